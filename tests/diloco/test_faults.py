"""Real processes, the real coordinator and real signals."""

import json
import os
import shutil
import signal
import time
from functools import partial
from statistics import mean

import psutil
import pytest

import skerry
from skerry import doctor
from skerry.checkpoint.load.checkpoint import open_checkpoint
from skerry.errors import EXIT_PREEMPTED
from tests import command
from tests.command import events, wait_for
from tests.diloco.fleet import Fleet, slow_steps
from tests.ranks import assert_close, configure

pytestmark = pytest.mark.slow
ENDLESS = {"run.steps": 10**6, "diloco.stall_timeout": 3, "diloco.fragments": 2, "diloco.delay": 1, "log.every": 20}
SERVES = {"diloco.advertise": "127.0.0.1", "diloco.follow_links": False}
SECRET = {"SKERRY_SECRET": "a secret that is long enough"}


def test_islands_of_every_layout_survive_every_fault(tmp_path):
    layouts = {
        "one": {"run.seed": 1},
        "fsdp": {"parallel.nproc": 2} | SERVES,
        "tp": {"parallel.tp": 2, "data.batch_size": 2} | SERVES,
    }
    with Fleet(tmp_path, ENDLESS | {"checkpoint.every": 50}) as fleet:
        fleet.start("one", layouts["one"], {"ATEN_CPU_CAPABILITY": "default"}, fresh=True)
        fleet.start("fsdp", layouts["fsdp"])
        fleet.await_round("one", "fsdp")
        fleet.start("tp", layouts["tp"])
        fleet.await_round(*layouts)
        members = json.loads(command.skerry("status", fleet.address, "--json").stdout)["members"]
        assert {(m["island"], m["ranks"], m["tokens_per_s"] > 0) for m in members} == {
            ("one", 1, True),
            ("fsdp", 2, True),
            ("tp", 2, True),
        }
        for process in [*fleet.islands["tp"].children(), psutil.Process(fleet.coordinator.pid)]:
            assert {c.laddr.ip.removeprefix("::ffff:") for c in process.net_connections() if c.status == "LISTEN"} == {
                "127.0.0.1"
            }

        fleet.signal("tp", signal.SIGSTOP)
        fleet.await_round("one", "fsdp")
        fleet.signal("tp", signal.SIGCONT)
        fleet.await_round(*layouts)

        fleet.coordinator.kill()
        fleet.coordinator.wait()
        fleet.start_coordinator()
        fleet.await_round(*layouts)

        ranks = fleet.islands["fsdp"].children()
        ranks[1].kill()
        fleet.wait("fsdp", status=1)
        assert "was killed by SIGKILL" in fleet.log("fsdp")
        assert not any(rank.is_running() for rank in ranks)
        fleet.await_round("one", "tp")
        fleet.assert_one_history(*layouts)

        # Every island dies. They come back with checkpoints of different ages, and on each other's layouts.
        fleet.signal("one", signal.SIGTERM)
        fleet.wait("one", status=EXIT_PREEMPTED)
        fleet.await_round("tp")
        fleet.signal("tp", signal.SIGTERM)
        fleet.wait("tp", status=EXIT_PREEMPTED)
        furthest, known = fleet.rounds("tp")[-1]["round"], len(fleet.rounds("fsdp"))
        fleet.start("fsdp", {"diloco.min_islands": 3})
        fleet.start("one", layouts["one"] | {"diloco.min_islands": 3})
        fleet.start("tp", {"diloco.min_islands": 3, "parallel.nproc": 2, "data.batch_size": 2})
        fleet.await_round(*layouts)
        # A round that a checkpoint caught on its way is logged again, and is no new one.
        numbers = [event["round"] for event in fleet.rounds("fsdp")]
        assert min(set(numbers[known:]) - set(numbers[:known])) > furthest
        fleet.assert_one_history(*layouts)


def test_an_island_that_spreads_its_experts_merges_as_one_that_does_not(corpus, tmp_path):
    common = {"model.experts": 4, "data.train": corpus, "data.val": corpus, "data.val_tokens": 256, "run.steps": 16}
    common |= {"diloco.min_islands": 2, "diloco.codec": "none", "diloco.delay": 1}
    weights = []
    for name, layout in (("plain", {}), ("spread", {"parallel.ep": 2, "parallel.cp": 2})):
        (tmp_path / name).mkdir()
        with Fleet(tmp_path / name, common, heartbeat=20) as fleet:
            fleet.start("a")
            fleet.start("b", layout)
            fleet.wait("a", "b")
            fleet.assert_one_history("a", "b")
            assert [event["islands"] for event in fleet.rounds("a")] == [["a", "b"]] * 4
        saved = open_checkpoint(tmp_path / name / "b")
        weights.append({tensor: saved.weights(tensor) for tensor in saved.names("model/")})
    assert_close(*weights, 1e-3)


def fault_in_exchange(number, method, call):
    from skerry.diloco.transport.transfer import Transfer

    slow_steps()
    real, calls = getattr(Transfer, method), iter(range(1, 10**9))
    setattr(Transfer, method, lambda *a: (next(calls) == call and os.kill(os.getpid(), number), real(*a))[1])


def hang_at(step):
    real = skerry.run.step.Stepper.step
    skerry.run.step.Stepper.step = lambda self, *a: time.sleep(1e6) if a[2] >= step else real(self, *a)


def spoil(step, factor):
    real = skerry.run.step.Stepper.step

    def spoiled(self, *arguments):
        result = real(self, *arguments)
        if arguments[2] == step:
            self._model.parts["model.layers.0.mlp.up_proj.weight"].tensor.mul_(factor)
        return result

    skerry.run.step.Stepper.step = spoiled


def test_faults_in_mid_exchange_a_hang_and_bad_updates_cost_the_others_nothing(corpus, tmp_path):
    faults = {
        "killed": partial(fault_in_exchange, signal.SIGKILL, "store_means", 3),
        "frozen": partial(fault_in_exchange, signal.SIGSTOP, "upload", 5),
        "hung": partial(hang_at, 13),
        "nan": partial(spoil, 16, float("nan")),
        "good": partial(spoil, 24, 1e4),
    }
    settings = ENDLESS | {"run.steps": 40, "diloco.min_islands": 5, "diloco.fragments": 1, "checkpoint.enabled": False}
    settings |= {"data.train": corpus, "optim.lr": 1e-2, "diloco.codec": "int4"}  # From four islands on, with shares.
    settings |= {"data.batch_size": 16, "log.every": 1}
    with Fleet(tmp_path, settings) as fleet:
        for name, fault in faults.items():
            fleet.start(name, {"diloco.step_timeout": 8} if name == "hung" else {}, before=fault)
        fleet.wait("good", "nan")
        fleet.assert_one_history(*faults)
        rounds = fleet.rounds("good")
    assert [event["round"] for event in rounds] == list(range(1, 11))
    assert (len(rounds[0]["islands"]), rounds[-1]["islands"]) == (5, ["good", "nan"])
    assert "nan" in [e["island"] for e in events(tmp_path / "good", "member") if e["change"] == "left out"]
    assert rounds[6]["members"]["good"]["clip"] < 0.01
    assert max(event["update_norm"] for event in rounds) < 10
    # An untrained model's loss is 5.7. The island that was reset learns as well as the one that was not.
    good, reset = (mean(step["loss"] for step in events(tmp_path / name, "step")[-8:]) for name in ("good", "nan"))
    assert reset < 4.5
    assert reset == pytest.approx(good, rel=0.15)


def test_strangers_are_turned_away_and_the_run_goes_on(tmp_path):
    strangers = {
        "diloco.codec": ({"diloco.codec": "int8"}, SECRET),
        "model.layers": ({"model.layers": 3}, SECRET),
        "data.tokenizer": ({"data.tokenizer": "bytes"}, SECRET),
        "diloco.island": ({"diloco.island": "a"}, SECRET),
        "another": ({}, {"SKERRY_SECRET": "another secret, long enough"}),
        "SKERRY_SECRET": ({}, {}),
    }
    with Fleet(tmp_path, ENDLESS, env=SECRET) as fleet:
        for name in "ab":
            fleet.start(name, env=SECRET, before=slow_steps)
        fleet.await_round("a", "b")
        for name, (settings, env) in strangers.items():
            fleet.start(name, settings, env)
        fleet.start("format", env=SECRET, before=older_format)
        fleet.wait(*strangers, "format", status=2)
        assert all(name in fleet.log(name).partition("error:")[2] for name in [*strangers, "format"])
        fleet.await_round("a", "b")
        assert {tuple(event["islands"]) for event in fleet.rounds("a")} == {("a", "b")}
        fleet.signal("a", signal.SIGINT)
        fleet.wait("a", status=EXIT_PREEMPTED)
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and SECRET["SKERRY_SECRET"].encode() in p.read_bytes()]


def older_format():
    from skerry.diloco.transport import sealing

    sealing.FORMAT = 1


def test_without_a_coordinator_islands_save_and_later_lose_no_step(tmp_path):
    with Fleet(tmp_path, ENDLESS | {"diloco.coordinator_timeout": 6, "log.every": 1}) as fleet:
        fleet.await_coordinator()
        for name in "ab":
            fleet.start(name, before=slow_steps)
        fleet.await_round("a", "b")
        fleet.coordinator.kill()
        fleet.wait("a", "b", status=1)
        assert "run the same command to resume" in fleet.log("a")
        fleet.start_coordinator()
        fleet.await_coordinator()
        for name in "ab":
            fleet.start(name, before=slow_steps)
        fleet.await_round("a", "b")
        fleet.assert_one_history("a", "b")
    steps = [event["step"] for event in events(tmp_path / "a", "step")]
    assert steps == list(range(1, len(steps) + 1))


def slow_downloads():
    from skerry.diloco.transport.transfer import Transfer

    real, delays = Transfer.fetch_updates, [0.5] * 6
    Transfer.fetch_updates = lambda *arguments: (real(*arguments), time.sleep(delays.pop() if delays else 0))[0]


def test_a_slow_joiner_catches_up_and_a_late_one_gets_the_final_weights(tmp_path):
    settings = ENDLESS | {"diloco.stall_timeout": 20, "diloco.inner_steps": 16, "run.steps": 320, "data.val": "random"}
    with Fleet(tmp_path, settings | {"diloco.min_islands": 1}) as fleet:
        fleet.start("a", before=partial(slow_steps, 0.05))
        wait_for(lambda: len(fleet.rounds("a")) > 3)
        fleet.start("b", before=slow_downloads)
        fleet.await_round("a", "b")
        wait_for(lambda: fleet.rounds("b")[-1]["round"] >= 18)
        fleet.signal("b", signal.SIGSTOP)
        wait_for(lambda: any(event["step"] for event in events(tmp_path / "a", "eval")))
        fleet.signal("b", signal.SIGCONT)
        fleet.wait("a", "b")
        fleet.assert_one_history("a", "b")
    assert events(tmp_path / "a", "eval")[-1]["val_loss"] == events(tmp_path / "b", "eval")[-1]["val_loss"]


def test_with_pacing_a_slow_island_takes_fewer_steps_and_weighs_less(tmp_path):
    with Fleet(tmp_path, {"run.steps": 48, "diloco.inner_steps": 12, "diloco.pacing": True}, heartbeat=20) as fleet:
        fleet.start("quick")
        fleet.start("slow", before=partial(slow_steps, 0.25))
        fleet.wait("quick", "slow")
        fleet.assert_one_history("quick", "slow")
        quick, slow = (fleet.rounds("quick")[-1]["members"][name] for name in ("quick", "slow"))
    assert slow["tokens"] < 0.6 * quick["tokens"]
    assert slow["weight"] == pytest.approx(slow["tokens"] / (slow["tokens"] + quick["tokens"]))


def test_descriptors_threads_and_memory_are_level_after_50_membership_changes(tmp_path):
    with Fleet(tmp_path, ENDLESS | {"diloco.min_islands": 1, "checkpoint.enabled": False}, heartbeat=1) as fleet:
        fleet.start("stayer", SERVES, before=partial(slow_steps, 0.05))
        fleet.await_round("stayer")
        levels = []
        for wave in range(7):
            guests = [f"guest-{wave}-{number}" for number in range(5)]
            for name in guests:
                fleet.start(name, SERVES)
            fleet.await_round("stayer", *guests)
            for name in guests:
                fleet.signal(name, signal.SIGKILL)
            for _ in range(2):
                fleet.await_round("stayer")
            stayer = fleet.islands["stayer"]
            levels.append((stayer.num_fds(), stayer.num_threads(), stayer.memory_info().rss / 2**20))
    (fds, threads, mib), last = levels[1], levels[-1]
    assert last[0] <= fds + 2, levels
    assert last[1] <= threads + 6, levels  # The server's pool grows to the most requests that ever came at once.
    assert last[2] <= mib + 10, levels


def test_islands_that_diverge_stop_and_go_on_from_a_healthy_checkpoint(corpus, tmp_path):
    settings = {"data.train": corpus, "checkpoint.every": 4, "checkpoint.keep": 1, "diloco.delay": 1}
    settings["run.tokens"] = 2 * 60 * 64  # A length in steps would let an island that starts late skip some.
    with Fleet(tmp_path, settings | {"optim.decay": "none", "diloco.stall_timeout": 3}) as fleet:
        for changes, status in (({"run.stop_after": 14}, 0), ({"optim.lr": 1e30, "optim.max_skipped": 99}, 1), ({}, 0)):
            for name in "ab":
                fleet.start(name, changes)
            fleet.wait("a", "b", status=status)
        assert "has been left out of 3 merges in a row" in fleet.log("a")
        assert fleet.rounds("a")[-1]["digest"] == fleet.rounds("b")[-1]["digest"]
    # Steps 13 and 14 were part of an update that was left out.
    assert [event["step"] for event in events(tmp_path / "a", "ready")] == [0, 14, 12]
    assert events(tmp_path / "a", "step")[-1]["loss"] < 4
    assert json.loads(command.skerry("status", tmp_path, "--json").stdout)["tokens"] == 2 * 60 * 64


def test_an_island_that_has_exited_does_not_turn_a_restart_away(tmp_path):
    with Fleet(tmp_path, ENDLESS, heartbeat=8) as fleet:
        for name in "ab":
            fleet.start(name, before=slow_steps)
        fleet.await_round("a", "b")
        for name in "ba":
            fleet.signal(name, signal.SIGTERM)
            fleet.wait(name, status=EXIT_PREEMPTED)
        for name in "ab":
            fleet.start(name, {"diloco.codec": "int8"})
        fleet.await_round("a", "b")


def test_an_island_that_cannot_be_reached_is_read_through_the_coordinator_and_doctor_finds_it(tmp_path):
    def reach():
        return doctor._reach(configure({"diloco.coordinator": fleet.address}))

    with Fleet(tmp_path, ENDLESS | SERVES) as fleet:
        fleet.await_coordinator()
        assert reach().status == "skip"
        fleet.start("open", before=slow_steps)
        wait_for(lambda: reach().status == "ok")
        # Nothing listens at that address, since the island is bound to 127.0.0.1.
        fleet.start("hidden", {"diloco.advertise": "127.0.0.2"}, before=slow_steps)
        for _ in range(3):
            fleet.await_round("hidden", "open")
        assert reach().detail.startswith("hidden is read through the store, as 127.0.0.2:")
        assert "The island at 127.0.0.2:" in fleet.log("open")
        served, stored = (fleet.rounds(name)[-1]["bytes_sent"] for name in ("open", "hidden"))
        assert served > stored


def test_a_coordinator_takes_a_new_run_after_an_old_one_and_is_a_store_like_any_other(tmp_path, monkeypatch):
    monkeypatch.setenv(*next(iter(SECRET.items())))
    with Fleet(tmp_path, {"run.steps": 8}) as fleet:
        for names, changes in (("ab", {}), ("cd", {"model.layers": 1, "run.steps": 12, "run.stop_after": 8})):
            for name in names:
                fleet.start(name, changes)
            fleet.wait(*names)
            assert [event["islands"] for event in fleet.rounds(names[0])] == [list(names)] * 2
        fleet.join("e")
        fleet.wait("e")
        assert [event["step"] for event in fleet.rounds("e")] == [12]
        assert fleet.rounds("e")[0]["digest"] in command.skerry("verify", fleet.address).stdout


def test_a_joiner_is_waited_for_and_outlives_a_coordinator_that_loses_its_files(tmp_path):
    with Fleet(tmp_path, ENDLESS) as fleet:
        fleet.start("founder", before=slow_steps)
        fleet.await_coordinator()
        fleet.join("joiner", before=partial(slow_steps, 0.1))
        fleet.await_round("founder", "joiner")
        fleet.coordinator.kill()
        fleet.coordinator.wait()
        shutil.rmtree(tmp_path / "coordinator")
        fleet.start_coordinator()
        for _ in range(3):
            fleet.await_round("founder", "joiner")
    # If only one had the last merge, the other fetches it, and its next update has only the steps since.
    changes = [event for name in ("founder", "joiner") for event in events(tmp_path / name, "member")]
    healed = [event["step"] for event in changes if event["change"] == "healed"]
    whole = [event for event in fleet.rounds("founder") if all(not 0 <= event["step"] - at <= 4 for at in healed)]
    assert len(whole) >= 2
    for event in whole:
        assert len({own["tokens"] for own in event["members"].values()}) == 1


def test_a_straggler_and_a_differing_rate_are_named(tmp_path):
    with Fleet(tmp_path, {"run.steps": 8, "diloco.delay": 0}, heartbeat=20) as fleet:
        fleet.start("quick")
        wait_for(lambda: list((tmp_path / "coordinator").glob("*/log/0")))
        fleet.start("slow", {"optim.lr": 1e-3}, before=partial(slow_steps, 0.6))
        fleet.wait("quick", "slow")
        assert "in a round for slow, whose steps take" in fleet.log("quick")
        assert "in a round for" not in fleet.log("slow")
        assert "differs from the founder, which is allowed: optim.lr is 0.001 here and 0.003 there" in fleet.log("slow")
