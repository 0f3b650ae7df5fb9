"""Merging over slow links, in network namespaces. Needs root, iproute2, an idle machine, and for a store MinIO."""

import statistics
import sys
import tempfile
from pathlib import Path

from harness import LOSS_WORKLOAD, events, finish, run_parts, show
from network import Network

HERE = Path(__file__).parent
INNER = 40
ISLAND = LOSS_WORKLOAD | {"data.train": "random", "model.vocab_size": 2048, "data.batch_size": 8, "log.every": 1}
ISLAND |= {"compute.compile": False, "checkpoint.enabled": False, "diloco.inner_steps": INNER}


def two_islands(settings, rounds, mbit, store=False):
    """Tokens/s, the share of time blocked, and the last settings. With no `mbit`, the relays add no delay."""
    with tempfile.TemporaryDirectory() as folder, Network(2, folder, store=store) as network:
        network.coordinator(port=29511)
        relay = [sys.executable, HERE / "relay.py", 0.05 if mbit else 0]
        network.start("hub", [*relay, f"{network.HUB}:29510={network.HUB}:29511"], "relay")
        islands = []
        for number in range(2):
            own = {"run.steps": (rounds + 1) * INNER}
            if not store:
                network.start(number, [*relay, f"{network.address(number)}:29600=127.0.0.1:29600"], "relay")
                own |= {"diloco.bind": "127.0.0.1", "diloco.port": 29600, "diloco.advertise": network.address(number)}
            if mbit:
                network.shape(number, {"10.77.0.0/24": mbit})
            islands.append(network.island(number, ISLAND | settings | own))
        finish(islands, 1800)
        # Whole rounds, without the first, which has no exchange before it, or the last, whose exchange is waited for.
        steps = events(network.run_dir(0), "step")[INNER : rounds * INNER]
        seconds, blocked = (sum(step[key] for step in steps) for key in ("step_s", "merge_s"))
        return len(steps) * 8 * 128 / seconds, blocked / seconds, events(network.run_dir(0), "settings")[-1]


def home_mbit(tokens_per_s):
    return round(1.164e6 * 32 / (INNER * 8 * 128 / tokens_per_s - 0.35) / 1e6 * 1.05, 1)


def home_store(args):
    """the same two islands and uplinks, each 100 ms from MinIO"""
    base, blocked, chosen = two_islands({}, args.rounds, None, store=True)
    rows = [["unshaped", base, 1.0, blocked, chosen["delay"]]]
    rate, blocked, chosen = two_islands({}, args.rounds, mbit := home_mbit(base), store=True)
    rows.append(["defaults", rate, rate / base, blocked, chosen["delay"]])
    show([[f"at {mbit} Mbit/s", "tokens/s", "of unshaped", "time in merge", "delay"], *rows])


def straggler(args):
    """four islands in MinIO, whose steps are sleeps of 0.1 s, and then with one of them at 1 s"""
    tiny = {"model.dim": 32, "model.layers": 1, "model.ffn_dim": 64, "model.vocab_size": 256, "data.seq_len": 16}
    tiny |= {"data.batch_size": 1, "diloco.inner_steps": 50, "run.steps": 50 * (args.rounds + 2), "optim.name": "adamw"}
    rows = []
    for slowest in (0.1, 1.0):
        with tempfile.TemporaryDirectory() as folder, Network(4, folder, store=True) as network:
            network.coordinator()
            commands = [[sys.executable, HERE / "slowed.py", seconds] for seconds in (0.1, 0.1, 0.1, slowest)]
            finish([network.island(number, ISLAND | tiny, command) for number, command in enumerate(commands)], 900)
            # All but the last round, whose exchange is waited for.
            steps = [
                step
                for n in range(3)
                for step in events(network.run_dir(n), "step")[1:]
                if step["step"] <= tiny["run.steps"] - 50
            ]
            rounds = events(network.run_dir(0), "round")
        speed = len(steps) / sum(step["step_s"] for step in steps)
        merged = sum("island-3" in event["islands"] for event in rounds)
        rows.append([slowest, speed, speed / rows[0][1] if rows else 1.0, f"{merged} of {len(rounds)}"])
    show([["the fourth's step, s", "the others' steps/s", "ratio", "rounds that it is in"], *rows])


def home(args):
    """two islands, 100 ms apart, at a rate where a blocking fp32 round waits half its time"""
    base, blocked, chosen = two_islands({}, args.rounds, None)
    mbit = home_mbit(base)
    rows, plain = [["unshaped", base, 1.0, blocked, chosen["delay"]]], {"diloco.codec": "none", "diloco.fragments": 1}
    for name, settings, rounds in (
        ("defaults", {}, args.rounds),
        ("blocking fp32", plain | {"diloco.delay": 0}, 2),
        ("zeroband's delayed mode", plain | {"diloco.delay_rule": "zeroband"}, 3),
    ):
        rate, blocked, chosen = two_islands(settings, rounds, mbit)
        rows.append([name, rate, rate / base, blocked, chosen["delay"]])
    show([[f"at {mbit} Mbit/s", "tokens/s", "of unshaped", "time in merge", "delay"], *rows])


def uneven(args):
    """four islands and a coordinator, with the link between two islands ten times slower than the rest"""
    seconds = {}
    for follow in (False, True):
        with tempfile.TemporaryDirectory() as folder, Network(4, folder) as network:
            network.coordinator()
            settings = {"diloco.follow_links": follow, "diloco.inner_steps": 2, "run.steps": 12, "data.batch_size": 1}
            settings |= {"diloco.delay": 0, "diloco.fragments": 1}
            network.shape("hub", {network.address(number): 8 for number in range(4)})
            for number in range(4):
                to_islands = {network.address(n): 0.8 if {n, number} == {0, 1} else 8 for n in range(4)}
                network.shape(number, to_islands | {network.HUB: 8})
            finish([network.island(number, ISLAND | settings) for number in range(4)], 900)
            rounds = zip(*(events(network.run_dir(number), "round") for number in range(4)), strict=True)
            seconds[follow] = statistics.median(max(event["exchange_s"] for event in own) for own in rounds)
    show(
        [
            ["following the links, s", "ignoring them, s", "ratio"],
            [seconds[True], seconds[False], seconds[True] / seconds[False]],
        ]
    )


if __name__ == "__main__":
    run_parts(__doc__, [home, uneven, home_store, straggler], rounds=4)
