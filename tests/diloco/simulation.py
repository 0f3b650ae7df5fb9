"""The real protocol and planner, on a simulated clock, store and tensors.

python -m tests.diloco.simulation 10000 [FIRST]       checks that many schedules
"""

import heapq
import itertools
import random
import sys
from collections import Counter
from dataclasses import replace
from functools import partial

from skerry import ranges
from skerry.config import Config
from skerry.diloco.log import effects, orders, snapshots
from skerry.diloco.log.admission import Wish
from skerry.diloco.log.defaults import ModelSize
from skerry.diloco.log.effects import Refused
from skerry.diloco.log.fragments import LaneSize
from skerry.diloco.log.header import Header, Pool
from skerry.diloco.log.liveness import Liveness
from skerry.diloco.log.protocol import Membership, Patience
from skerry.diloco.log.reading import Reader
from skerry.diloco.log.records import (
    Heartbeat,
    Link,
    Member,
    Offer,
    Order,
    Record,
    Rollback,
    Run,
    Speed,
    StoredLane,
    StoredUpdate,
    Verdict,
    Workload,
)
from skerry.diloco.log.settings import settings_of
from skerry.errors import InputError, RunError, Unavailable
from skerry.hashing import digest

LANES = 4
TIMEOUT = 8.0
WRITES = (effects.Write, effects.Create, effects.Delete, effects.Upload, effects.StoreMeans)
WRITES += (effects.SaveLane, effects.SaveOrigin)
LOCAL = (effects.Apply, effects.Appear, effects.KeepSnapshot, effects.Warn)


class Process:
    """One start of an island."""

    def __init__(self, world, name, checkpoint):
        self.world, self.name = world, name
        draw = world.random
        first = [f"0:{digest(draw.choice('aab'), lane)[:8]}" for lane in range(LANES)]
        header, self.rows = checkpoint or (Header(first), [])
        self.lanes = list(header.lanes)
        self.step_seconds = draw.choice([0.2, 0.2, 0.25, 2.0])
        me = Member(
            id=f"{next(world.ids):x}",
            name=name,
            started=world.now,
            place=name if checkpoint else str(draw.random()),
            addresses=[],
            workload=Workload("data", batch=1 + len(name) % 3, seq_len=8),
            speed=Speed(ranks=1),
            min_islands=world.min_islands,
            carry_on=True,
            paces=world.paces,
            checks=world.checks,
        )
        wish = Wish(world.settings, {}, 0.0, world.is_coordinator, pool=Pool(world.rows_per_epoch))
        self.member = Membership(me, wish, header, world.size, Patience(at_start=1e9))
        self.liveness = Liveness(TIMEOUT)
        self.state, self.offer, self.held, self.means = "joining", None, set(), {}
        self.keys = None  # Of the run that it beats in.
        self.ended = self.stops = False
        self.frozen_until = 0.0
        self.last_beat = self.verdict = None
        world.run(self, self.life())

    def life(self):
        member = self.member
        yield from self.settle(None)
        while not member.done:
            header, me = member.header, member.me
            self.state = "training"
            steps = header.due(header.merges) - header.step
            taken = len(self.rows) // me.workload.batch
            is_early = is_paced = False
            while taken < steps and not self.stops:
                lease = ranges.after(header.leases.rows_of(me.name, me.workload.data), len(self.rows))
                if is_early := ranges.count(lease) < me.workload.batch:
                    break
                yield effects.Pause(self.step_seconds)
                self.rows = self.rows + ranges.rows_in(ranges.first(lease, me.workload.batch))
                taken += 1
                if self.world.random.random() < 0.3:
                    self.world.checkpoints[self.name] = (header, self.rows)
                if me.paces and self.keys.due(header.merges) in self.world.objects:
                    break
                if is_paced := taken < steps <= taken * header.strides.get(me.name, 1):
                    break
            id = f"{next(self.world.ids):x}"
            norm = None if self.world.is_faulty and self.world.random.random() < 0.02 else 1.0
            step = header.step + min(taken, steps) if self.stops else header.due(header.merges)
            self.offer = Offer(id, step, len(self.rows), 1 + len(self.rows), taken, norm, self.world.now)
            self.offer = replace(self.offer, lands_at=step, is_early=is_early, is_paced=is_paced, verdict=self.verdict)
            self.world.trained[id] = self.rows
            self.held = {id}
            member.me = replace(me, speed=replace(me.speed, step_seconds=self.step_seconds))
            self.state = "merging"
            if self.stops:
                yield from member.leave(self.offer)
                self.end("left")
                return
            yield from self.settle(self.offer)
            self.rows = []
            self.judge(header)
        self.world.finished.append(member.header)
        self.end("finished")

    def judge(self, before):
        """All find the same merges harmful."""
        world = self.world
        header = self.member.header
        if self.member.outcome.is_outdated or not world.checks or header.records < before.records:
            self.verdict = None
        elif world.is_faulty and int(header.digest, 16) % 4 == 0:
            self.verdict = Verdict(min(before.records, header.records - 1), harmed=header.records)
        else:
            self.verdict = Verdict(header.records)

    def settle(self, offer):
        yield from self.member.settle(offer)
        assert self.lanes == self.member.header.lanes
        self.world.agree(self.member.run.id, self.member.header.records, self.member.header.digest)
        if self.member.outcome.is_outdated:
            self.rows = []

    def end(self, state):
        self.heartbeat()
        if state and self.keys:
            self.state = state
            self.last_beat = None
            self.heartbeat()
        self.ended = True

    def heartbeat(self):
        """Writes the heartbeat that its thread would last have sent."""
        world = self.world
        number = int(world.now / (TIMEOUT / 4))
        is_able = self.keys and not self.ended and world.now >= max(self.frozen_until, world.down_until)
        if is_able and number != self.last_beat:
            self.last_beat = number
            own = Heartbeat(self.name, self.member.me.id, number, self.state, TIMEOUT, 0, None, [])
            world.objects[self.keys.heartbeat(self.name)] = own

    def carry_out(self, effect, kept):
        """`kept` is the order for the snapshot that the caller is storing."""
        world = self.world
        stored = world.objects
        match effect:
            case effects.Read(keys, _):
                return [stored.get(key) for key in keys]
            case effects.Write(key, value):
                stored[key] = value
            case effects.Create(key, value):
                if isinstance(value, Record) and key not in stored:
                    world.note_record(key, value)
                world.seen["runs replaced"] += isinstance(value, Run) and value.number > 0 and key not in stored
                return stored.setdefault(key, value) is value
            case effects.List(prefix):
                return [key for key in stored if key.startswith(f"{prefix}/")]
            case effects.Delete(keys):
                world.seen["deletions"] += sum(stored.pop(key, None) is not None for key in keys)
            case effects.Probe():
                return Link(1e6, 1e6, 0.02), TIMEOUT
            case effects.Look(run, members):
                for member in members:
                    world.current[member.name].heartbeat()
                beats = [stored.get(run.keys.heartbeat(member.name)) for member in members]
                return [self.liveness.note(*pair, world.now) for pair in zip(members, beats, strict=True)]
            case effects.SaveOrigin(keys, header):
                stored |= {keys.lane(header, lane): own for lane, own in enumerate(self.lanes)}
                return 50
            case effects.SaveLane(lane):
                header = kept.snapshot.header
                stored[kept.run.keys.lane(header, lane)] = header.lanes[lane]
            case effects.LoadSnapshot(run, header):
                lanes = [
                    own if own == header.lanes[lane] else stored.get(run.keys.lane(header, lane))
                    for lane, own in enumerate(self.lanes)
                ]
                if None in lanes:
                    world.seen["snapshot deleted under a reader"] += 1
                    return Refused("it has gone")
                world.seen["snapshots loaded"] += 1
                self.lanes, self.held, self.means = lanes, set(), {}
            case effects.Upload(run, merge):
                stored[run.keys.update(merge, self.offer.id, 0)] = True
                return StoredUpdate(self.offer.id, "entropy", [[StoredLane(0, 100)]]), []
            case effects.FetchUpdates(run, merge, updates, _):
                return self.fetch(run, merge, updates)
            case effects.StoreMeans(run, record, lanes, left_out):
                assert not left_out, "a sound update is left out of a mean"
                return self.store_means(run, record, lanes)
            case effects.FetchMeans(run, record, lanes):
                self.means |= {lane: stored.get(run.keys.mean(record.merge_number, lane)) for lane in lanes}
                has_gone = None in map(self.means.get, lanes)
                world.seen["mean deleted under a reader"] += has_gone
                return "it has gone" if has_gone else None
            case effects.Apply(record):
                return self.apply(record)
            case effects.KeepSnapshot(run, snapshot, sharers):
                assert snapshot.header.lanes == self.lanes
                share = snapshots.share_of(self.name, sharers, range(LANES))
                world.run(self, snapshots.keep(run, snapshot, range(LANES), share, TIMEOUT), effect)
            case effects.Appear(run):
                self.keys, self.last_beat = run.keys, None
            case effects.Warn(message):
                assert "shared state" not in message
                world.seen["late"] += "too late" in message
        return None

    def fetch(self, run, merge, updates):
        self.held |= {
            own.offer for own in updates.values() if run.keys.update(merge, own.offer, 0) in self.world.objects
        }
        gone = {name: "it has gone" for name, update in updates.items() if update.offer not in self.held}
        self.world.seen["update deleted under a reader"] += bool(gone)
        return gone

    def store_means(self, run, record, lanes):
        """A mean's value is drawn when it is first stored, so an island can have it only from the store."""
        world = self.world
        gone = self.fetch(run, record.merge_number, record.merge.updates)
        for lane in [] if gone else lanes:
            key = run.keys.mean(record.merge_number, lane)
            if key not in world.objects:
                world.seen["means made again after their deletion"] += key in world.means
                world.seen["means of a summer that died"] += world.current[record.merge.shares.summers[lane]].ended
                world.seen["means"] += 1
                world.objects[key] = world.means.setdefault(key, next(world.ids))
        return gone

    def apply(self, record):
        merge = record.merge
        offers = {name: update.offer for name, update in merge.updates.items()}
        assert merge.shares or set(offers.values()) <= self.held
        for lane in range(LANES) if offers else []:
            if lane % record.after.fragments == merge.fragment:
                mean = self.means[lane] if merge.shares else [offers, merge.weights]
                assert mean
                self.lanes[lane] = f"1:{digest(self.lanes[lane], mean)[:8]}"
        self.held, self.means = set(), {}
        return replace(record.after, lanes=list(self.lanes))


class Owner(Process):
    """Whoever runs a command. It only makes requests."""

    def __init__(self, world):
        self.world = world
        self.liveness = Liveness(TIMEOUT)
        self.ended, self.frozen_until, self.state = False, 0.0, None


class World:
    def __init__(self, seed):
        self.random = draw = random.Random(seed)
        count = 32 if seed % 200 == 0 else 12 if seed % 50 == 1 else 1 + seed % 5
        self.names = [f"{'i' * (1 + number % 3)}{number}" for number in range(count)]
        diloco = {"store": "simulated", "inner_steps": 4, "fragments": draw.choice([1, 1, 2])}
        if seed % 4 == 1:  # The round then follows the speed of the fastest island.
            del diloco["inner_steps"]
        self.rows_per_epoch = draw.randrange(5, 25 * count)
        self.budget = 2 * self.rows_per_epoch if seed % 3 == 2 else None
        length = {"epochs": 2} if self.budget else {"steps": 12 if count > 5 else 28 if "inner_steps" in diloco else 64}
        self.settings = settings_of(Config(run=length, diloco=diloco), {}, None)
        self.checks = draw.random() < 0.5
        # With the smaller mean, shares are worth it from three islands on.
        update_bytes = {"entropy": 100, "int4": draw.choice([30, 30, 300])}
        self.size = ModelSize([LaneSize(lane, 64) for lane in range(LANES)], update_bytes, 40 * count)
        self.is_coordinator = seed % 7 == 3
        self.min_islands = 1 if self.is_coordinator else draw.choice([1, 1, 1, count])
        self.paces = draw.random() < 0.8
        self.calm_at = draw.uniform(10, 90)
        self.flakiness = draw.choice([0, 0.02, 0.2])
        self.now = self.down_until = 0.0
        self.ids, self.events = itertools.count(1), []
        self.objects, self.checkpoints, self.current, self.trained, self.digests = {}, {}, {}, {}, {}
        self.finished, self.seen, self.means = [], Counter(), {}
        for name in self.names:
            self.at(draw.choice([0, 0, draw.uniform(0, 20)]), self.start, name)
        for _ in range(draw.randrange(3 + 2 * count)):
            self.at(draw.uniform(0, self.calm_at), self.fault)

    @property
    def is_faulty(self):
        return self.now < self.calm_at

    def agree(self, run, records, digest):
        """Call with each state that an island trains from, or plans a record from."""
        assert self.digests.setdefault((run, records), digest) == digest, "two histories"

    def note_record(self, key, record):
        if record.before:
            self.agree(key.partition("/")[0], record.number, record.before)
        earlier = self.objects.get(key.replace(f"/{record.number}", f"/{record.number - 1}"))
        if isinstance(earlier, Record) and record.merge:
            self.seen["rounds changed"] += earlier.after.in_force.inner_steps != record.after.in_force.inner_steps
        if isinstance(record.change, Rollback):
            self.seen["rollbacks by the owner" if record.change.by_owner else "merges undone"] += 1

    def owner(self):
        """It turns the run back to the last sound state, or it expels an island and lets it in again."""
        reader = Reader()
        run = yield from reader.run()
        last = run and (yield from reader.last_record(run))
        if not last or self.is_coordinator:
            return
        to = max(1, last.after.sound)
        target = yield from reader.header_after(run, to)

        def plan_rollback(last):
            if last.after.done or last.after.records <= to or last.after.sound > to:
                return orders.plan_order(last, Order("stop"))
            return orders.plan_rollback(
                last, target, Rollback(to, target.step, by_owner=True), self.now, last.after.records
            )

        if self.random.random() < 0.7:
            yield from orders.append(reader, run, plan_rollback)
            return
        name = self.random.choice(self.names)
        for kind in ("expel", "admit"):
            yield from orders.append(reader, run, partial(orders.plan_order, order=Order(kind, name)))
            yield effects.Pause(self.random.uniform(0, 10))

    def at(self, time, action, *arguments):
        heapq.heappush(self.events, (time, next(self.ids), action, arguments))

    def start(self, name):
        if self.random.random() < 0.3:
            self.checkpoints.pop(name, None)  # Its disk is lost.
        self.current[name] = Process(self, name, self.checkpoints.get(name))

    def fault(self):
        draw = self.random
        running = [process for process in self.current.values() if not process.ended]
        kind = draw.choice(["crash", "crash", "all crash", "freeze", "freeze", "preempt", "outage", "owner"])
        if kind == "owner":
            return self.run(Owner(self), self.owner())
        if kind == "outage":
            if self.is_coordinator and draw.random() < 0.5:
                self.seen["logs lost"] += 1
                self.objects.clear()
            for process in running:
                process.heartbeat()
            self.down_until = self.now + draw.expovariate(1 / 15)
        for process in running if kind == "all crash" else draw.sample(running, min(1, len(running))):
            process.heartbeat()
            if kind == "freeze":
                process.frozen_until = self.now + draw.choice([1, 5, 20, 200]) * draw.random()
            elif kind == "preempt":
                process.stops = True
            elif kind != "outage":
                process.end(None)
                self.at(self.now + draw.choice([0, 3, 40]) * draw.random(), self.start, process.name)

    def run(self, process, steps, kept=None):
        self.at(self.now, self.resume, process, steps, kept, None)

    def resume(self, process, steps, kept, answer):
        if process.ended:
            return
        if self.now < process.frozen_until:
            return self.at(process.frozen_until, self.resume, process, steps, kept, answer)
        if isinstance(answer, Unavailable):
            process.liveness.forget()
        try:
            effect = steps.send(self.now if answer is effects.Pause else answer)
            while isinstance(effect, LOCAL):
                effect = steps.send(process.carry_out(effect, kept))
        except StopIteration:
            if process.state == "left":
                self.at(self.now + self.random.uniform(0, 30), self.start, process.name)
            return
        except (InputError, RunError) as error:
            # A record of its crashed forerunner's was late, and has replaced it. Or a coordinator has another run.
            is_another_run = self.is_coordinator and "checkpoint is of run" in str(error)
            self.seen["expelled"] += (is_expelled := "has expelled" in str(error))
            if "another island has joined" not in str(error) and not is_another_run and not is_expelled:
                raise
            process.end(None)
            return self.at(self.now + 5 * is_expelled, self.start, process.name)
        if isinstance(effect, effects.Pause):
            self.at(self.now + effect.seconds, self.resume, process, steps, kept, effects.Pause)
        else:
            is_slow = isinstance(effect, effects.LoadSnapshot) and self.is_faulty
            self.at(
                self.now + self.random.expovariate(0.2 if is_slow else 30), self.serve, process, steps, kept, effect
            )

    def serve(self, process, steps, kept, effect):
        draw = self.random
        is_flaky = self.is_faulty and draw.random() < self.flakiness
        fault = draw.choice(["throttled", "lost reply", "409", "held up"]) if is_flaky else None
        answer = Unavailable("simulated")
        if self.now < self.down_until or fault == "throttled":
            pass
        elif fault == "409" and isinstance(effect, effects.Create):
            answer = False
        elif fault == "held up" and isinstance(effect, effects.Write | effects.Create | effects.Delete):
            self.at(self.now + draw.uniform(0, 10), process.carry_out, effect, kept)
        elif fault and isinstance(effect, WRITES):
            process.carry_out(effect, kept)
        elif not process.ended or isinstance(effect, WRITES):
            answer = process.carry_out(effect, kept)
        self.at(self.now + draw.expovariate(30), self.resume, process, steps, kept, answer)

    def play(self):
        limit = self.now + 3000
        while self.events:
            self.now, _, action, arguments = heapq.heappop(self.events)
            assert self.now < limit, "no progress after the faults stopped"
            action(*arguments)


def check(seed):
    """Returns counts of the rare things that happened."""
    world = World(seed)
    world.play()
    assert all(process.state == "finished" for process in world.current.values())
    if not world.is_coordinator:  # There, an island that comes after the end starts a new run.
        world.names.append("newcomer")  # The store alone must be enough.
        world.start("newcomer")
        world.play()
        assert len({(header.lanes_digest, header.tokens) for header in world.finished}) == 1
    assert len(world.finished) == len(world.names)

    for run in [own for own in world.objects.values() if isinstance(own, Run)]:
        log = {own.number: own for key, own in world.objects.items() if key.startswith(run.keys.log)}
        header = log[max(log)].after if log else run.origin
        rows = []
        for merge in filter(None, (log[number].merge for number in ranges.rows_in(header.history))):
            for own in merge.contributions.values():
                assert ranges.rows_in(own.rows) == world.trained[own.offer], "the log has other rows than were trained"
                rows += ranges.rows_in(own.rows)
        assert len(rows) == len(set(rows)), "a row was merged twice"
        assert header.tokens == run.origin.tokens + 8 * len(rows) == 8 * header.leases.merged("data")
        if world.budget and header.done:
            assert 0 <= header.tokens / 8 - world.budget < 3, "the run has another length than was asked for"
    assert all(header.tokens for header in world.finished)
    return world.seen


def check_all(seeds):
    seen = Counter()
    for seed in seeds:
        try:
            seen += check(seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error}") from error
    return seen


if __name__ == "__main__":
    count, first = [*map(int, sys.argv[1:]), 0][:2]
    print(dict(check_all(range(first, first + count))))
