"""Four islands in network namespaces with a fault every 30 s, against a run without faults on as many tokens.

Needs root and iproute2. Both runs have a length in tokens, so they end on as many whatever the faults cost.
"""

import argparse
import itertools
import json
import random
import signal
import time
from pathlib import Path

from harness import LOSS_WORKLOAD, corpus_settings, events, finish, show
from network import Network

SETTINGS = {"data.batch_size": 4, "diloco.inner_steps": 20, "diloco.delay": 2, "log.every": 1}
SETTINGS |= {"run.steps": None, "optim.warmup_steps": 40, "optim.decay_steps": None, "compute.compile": False}
SETTINGS |= {"model.dim": 64, "model.layers": 2, "model.ffn_dim": 192, "checkpoint.resume": "never"}
FAULTS = ("kill", "freeze", "isolate", "partition", "coordinator", "preempt")
OUTAGE = 8


def run(folder, settings, faulty, store):
    """Returns the faults as [kind, island, start]."""
    generator, faults, kinds = random.Random(0), [], itertools.cycle(FAULTS)
    with Network(4, folder, settings["diloco.stall_timeout"], store=store) as network:
        coordinator = network.coordinator()
        islands = [network.island(number, settings) for number in range(4)]

        def rounds():
            return max((events(network.run_dir(number), "round") for number in range(4)), key=len)

        while not rounds():
            time.sleep(1)
        due = time.time()
        while faulty:
            time.sleep(max(0, (due := due + 30) - time.time()))
            if rounds()[-1]["run_tokens"] > 0.975 * settings["run.tokens"]:
                break
            assert time.time() - rounds()[-1]["time"] < 120, "the run hangs"
            kind, victim = next(kinds), generator.randrange(4)
            faults.append([kind, None if kind == "coordinator" else victim, time.time()])
            if kind in ("kill", "preempt"):
                islands[victim].send_signal(signal.SIGKILL if kind == "kill" else signal.SIGTERM)
                islands[victim].wait(60)
                islands[victim] = network.island(victim, settings | {"checkpoint.resume": "auto"})
            elif kind == "freeze":
                islands[victim].send_signal(signal.SIGSTOP)
                time.sleep(OUTAGE)
                islands[victim].send_signal(signal.SIGCONT)
            elif kind == "coordinator":
                coordinator.kill()
                coordinator.wait()
                coordinator = network.coordinator()
            else:
                # In a store, the only link that an island has is the one that leads there.
                cure = network.cut(victim, None if kind == "isolate" or store else set(range(4)) - {victim})
                time.sleep(OUTAGE)
                cure()
        finish(islands, 7200)
    return faults


def summary(folder, faults):
    """An island counts as a survivor except in the 30 s after a fault of its own."""
    busy = total = 0
    digests, losses = {}, set()
    for number in range(4):
        run_dir, own = folder / f"island-{number}", [start for _, victim, start in faults if victim == number]
        for step in events(run_dir, "step"):
            if not any(start < step["time"] and step["time"] - step["step_s"] < start + 30 for start in own):
                busy, total = busy + step["step_s"] - step["merge_s"], total + step["step_s"]
        for event in (rounds := events(run_dir, "round")):
            digests.setdefault(event["round"], set()).add(event["digest"])
        losses.add(events(run_dir, "eval")[-1]["val_loss"])
    (loss,) = losses
    minutes = (rounds[-1]["time"] - rounds[0]["time"]) / 60
    return [
        len(faults),
        minutes,
        len(digests),
        sum(len(d) > 1 for d in digests.values()),
        rounds[-1]["run_tokens"],
        busy / total,
        loss,
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/chaos"))
    parser.add_argument("--tokens", type=int, default=10_000_000, help="choose them to last 20 minutes")
    parser.add_argument("--only", choices=["calm", "chaos"], help="do one run now; results are kept in --out")
    parser.add_argument("--store", action="store_true", help="meet in MinIO, and restart that for the coordinator")
    parser.add_argument("--timeout", type=float, help="seconds, for heartbeats and transfers, in place of the defaults")
    args = parser.parse_args()
    given = {"run.tokens": args.tokens, "diloco.stall_timeout": args.timeout}
    settings, results = LOSS_WORKLOAD | corpus_settings(args.corpus) | SETTINGS | given, {}
    for name in ("calm", "chaos"):
        if not (path := args.out / f"{name}.json").exists() and args.only in (None, name):
            path.write_text(json.dumps(run(args.out / name, settings, name == "chaos", args.store)))
        if path.exists():
            results[name] = summary(args.out / name, json.loads(path.read_text()))
    rows = [[name, *own] for name, own in results.items()]
    if len(results) == 2:
        rows.append(
            ["ratio", *[None] * 4, *(a / b for a, b in zip(results["chaos"][4:], results["calm"][4:], strict=True))]
        )
    show([["", "faults", "minutes", "rounds", "split", "tokens", "computing", "validation loss"], *rows])


if __name__ == "__main__":
    main()
