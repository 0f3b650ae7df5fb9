"""The README's commands as they are printed, with only their length cut, from a fresh `pip install .`.

It takes about a quarter of an hour on two cores. `.ci/run` runs the one that is left out, the tests.
"""

import gzip
import json
import os
import re
import secrets
import site
import statistics
import subprocess
import tempfile
import time
import venv
from contextlib import contextmanager
from pathlib import Path

from fine_tuning import BOATS, harbour_calls, write_chats
from harness import corpus_settings, events, run_parts, show

ROOT = Path(__file__).resolve().parents[1]
README = (ROOT / "README.md").read_text()
PRINTED = [line.partition(" #")[0].strip() for line in re.findall(r"^    (\S.*)", README, re.MULTILINE)]
TRAINS = ("skerry train", "skerry local", "python3 start.py demo")


def write_inputs(folder, corpus):
    """The files that the commands name."""
    (folder / "start.py").symlink_to(ROOT / "start.py")
    (folder / "books").mkdir()
    for number, path in enumerate(sorted(corpus.glob("train*"))):
        with gzip.open(path, "rt") if path.suffix == ".gz" else open(path) as rows:
            (folder / f"books/{number}.txt").write_text("\n\n".join(json.loads(row)["text"] for row in rows))
    write_chats(folder / "chats.jsonl", harbour_calls(BOATS, 400))
    (folder / "run.toml").write_text('[data]\ntrain = "books"\n')


class Site:
    """A folder with those files, and a shell whose `skerry` is the installed one."""

    def __init__(self, folder, args, env):
        folder.mkdir()
        write_inputs(folder, corpus_settings(args.corpus)["data.train"])
        self.folder = folder
        self._steps = args.steps
        self._env = env

    def run(self, command, cwd=None):
        """Returns the seconds that it took."""
        if command.startswith(TRAINS):
            command += f" --run.steps {self._steps}"
        print(f"$ {command}", flush=True)
        started = time.monotonic()
        subprocess.run(["bash", "-c", command], cwd=cwd or self.folder, env=self._env, check=True, timeout=3600)
        return time.monotonic() - started


@contextmanager
def installed(args):
    """Yields a function that makes a Site. Skerry's dependencies are this environment's."""
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        venv.create(home / "venv", with_pip=True)
        (packages,) = home.glob("venv/lib/*/site-packages")
        (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
        env = os.environ | {"PATH": f"{home / 'venv/bin'}{os.pathsep}{os.environ['PATH']}"}
        subprocess.run(["bash", "-c", "pip install . --quiet"], cwd=ROOT, env=env, check=True)
        yield lambda name, **variables: Site(home / name, args, env | variables)


def first(args):
    """its first `skerry train`, then an export and a sample; and the optimizer's share of a step"""
    command = next(line for line in PRINTED if line.startswith("skerry train"))
    run_dir = command.partition("--run.dir ")[2]
    with installed(args) as new_site:
        own = new_site("site")
        for line in (command, f"skerry export {run_dir} --out exported", f"skerry generate {run_dir}"):
            own.run(line)
        (ready,) = events(own.folder / run_dir, "ready")
        steps = events(own.folder / run_dir, "step")[1:]
    figures = [statistics.median(step[name] for step in steps) for name in ("step_s", "optimizer_s", "peak_mib")]
    show(
        [
            ["precision", "compiled", "seconds a step", "in the optimizer", "peak MiB", "the optimizer's share"],
            [ready["dtypes"]["compute"], ready["compiled"], *figures, figures[1] / figures[0]],
        ]
    )


@contextmanager
def local_s3():
    """Yields the variables with which `s3://bucket` is on loopback."""
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        client = boto3.client("s3", "us-east-1", endpoint_url=url, aws_access_key_id="x", aws_secret_access_key="x")
        client.create_bucket(Bucket="bucket")
        variables = {"ENDPOINT_URL": url, "ACCESS_KEY_ID": "x", "SECRET_ACCESS_KEY": "x"}
        yield {f"AWS_{name}": value for name, value in (variables | {"EC2_METADATA_DISABLED": "true"}).items()}
    finally:
        server.stop()


def others(args):
    """all the rest, each at a site of its own"""
    commands = [line for line in PRINTED if not line.startswith(("python3 start.py test", "export SKERRY_SECRET="))]
    commands.remove(next(line for line in commands if line.startswith("skerry train")))
    rows = [["command", "seconds"]]
    with installed(args) as new_site, local_s3() as variables:
        variables["SKERRY_SECRET"] = secrets.token_hex(16)
        for number, command in enumerate([*commands, "skerry --help"]):
            rows.append([command, new_site(f"site-{number}", **variables).run(command)])
    show(rows)


if __name__ == "__main__":
    run_parts(__doc__, [first, others], corpus=None, steps=3)
