"""Islands in network namespaces of their own, joined by a bridge in another. Needs root and iproute2."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from harness import SKERRY, end_children, flags, start


def sh(command):
    return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout


class Network(ExitStack):
    """Island N has the address 10.77.0.(N+1). The coordinator, or MinIO, runs in the bridge's namespace."""

    HUB = "10.77.0.254"

    def __init__(self, islands, folder, heartbeat_timeout=None, store=False):
        super().__init__()
        self.folder, self.count = Path(folder), islands
        self._prefix, self._timeout = f"skerry-{os.getpid()}-{secrets.token_hex(2)}", heartbeat_timeout
        self.env = {"SKERRY_SECRET": secrets.token_hex(), "OMP_NUM_THREADS": "1"}
        self._processes = []
        self.store = "s3://bucket/run" if store else None
        if store:
            user, password = "benchmark", secrets.token_hex()
            self.env |= {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password}
            self.env |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "AWS_ENDPOINT_URL": f"http://{self.HUB}:29510"}
            self.env |= {"AWS_ACCESS_KEY_ID": user, "AWS_SECRET_ACCESS_KEY": password, "AWS_REGION": "us-east-1"}

    def __enter__(self):
        super().__enter__()
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the namespaces are deleted then too.
        for space in ("hub", *range(self.count)):
            sh(f"ip netns add {self._prefix}-{space}")
            self.callback(sh, f"ip netns delete {self._prefix}-{space}")
            self.sh(space, "ip link set lo up")
        self.callback(end_children, self._processes)
        self.sh("hub", "ip link add name hub up type bridge")
        self.sh("hub", f"ip address add {self.HUB}/24 dev hub")
        for number in range(self.count):
            self.sh("hub", f"ip link add port{number} type veth peer name eth0 netns {self._prefix}-{number}")
            self.sh("hub", f"ip link set port{number} master hub up")
            self.sh(number, f"ip address add {self.address(number)}/24 dev eth0")
            self.sh(number, "ip link set eth0 up")
        return self

    def address(self, number):
        return f"10.77.0.{number + 1}"

    def sh(self, space, command):
        return sh(f"ip netns exec {self._prefix}-{space} {command}")

    def start(self, space, command, log):
        command = ["ip", "netns", "exec", f"{self._prefix}-{space}", *command]
        self._processes.append(start(command, self.folder / f"{log}.log", self.env))
        return self._processes[-1]

    def coordinator(self, port=29510):
        """Or MinIO. Either keeps its objects when it is started again."""
        if self.store:
            if not shutil.which("minio"):
                sys.exit("This needs `minio` on the PATH. scripts/try-store.sh says where to get it.")
            (self.folder / "minio/bucket").mkdir(parents=True, exist_ok=True)
            options = ["--quiet", "--address", f"{self.HUB}:{port}", "--certs-dir", self.folder / "certs"]
            return self.start("hub", ["minio", "server", self.folder / "minio", *options], "minio")
        options = {"bind": f"{self.HUB}:{port}", "dir": self.folder / "log", "heartbeat-timeout": self._timeout}
        return self.start("hub", [*SKERRY, "coordinator", *flags(options)], "coordinator")

    def run_dir(self, number):
        return self.folder / f"island-{number}"

    def island(self, number, settings, command=SKERRY):
        own = {"run.dir": self.run_dir(number), "diloco.island": f"island-{number}", "diloco.min_islands": self.count}
        serving = {"diloco.coordinator": f"{self.HUB}:29510", "diloco.bind": "eth0"}
        own |= {"diloco.store": self.store} if self.store else serving
        return self.start(number, [*command, "train", *flags(own | settings)], f"island-{number}")

    def shape(self, space, mbit_to):
        """Limits what an island, or the "hub", sends to each of some addresses."""
        device = "hub" if space == "hub" else "eth0"
        self.sh(space, f"tc qdisc replace dev {device} root handle 1: htb")
        for lane, (address, mbit) in enumerate(mbit_to.items(), 1):
            self.sh(space, f"tc class add dev {device} parent 1: classid 1:{lane} htb rate {mbit}mbit quantum 1500")
            self.sh(space, f"tc filter add dev {device} parent 1: u32 match ip dst {address} flowid 1:{lane}")

    def cut(self, number, others=None):
        """Silently drops an island's packets: all of them, or those to some others. Returns the cure."""
        if others is None:
            self.sh("hub", f"ip link set port{number} nomaster")
            return lambda: self.sh("hub", f"ip link set port{number} master hub")
        addresses = [self.address(other) for other in others]
        for address in addresses:
            self.sh(number, f"ip neighbour replace {address} lladdr 02:00:00:00:00:01 dev eth0 nud permanent")
        return lambda: [self.sh(number, f"ip neighbour delete {address} dev eth0") for address in addresses]
