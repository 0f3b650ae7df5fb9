"""The protocol's pure functions."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry import Config, ranges
from skerry.diloco.log import admission, shares
from skerry.diloco.log.admission import Wish
from skerry.diloco.log.defaults import ModelSize
from skerry.diloco.log.fragments import LaneSize
from skerry.diloco.log.header import Header
from skerry.diloco.log.leases import Demand, Leases
from skerry.diloco.log.planner import plan_join, plan_merge
from skerry.diloco.log.records import Link, Member, Offer, Run, Speed, StoredOffer, StoredUpdate, Workload
from skerry.diloco.log.settings import settings_of
from skerry.diloco.merge.footprint import model_size
from skerry.diloco.schedule import MergeSchedule
from skerry.models.registry import model_spec

RUN = Run("a1", 0, Header(["0:"], run="a1"), {}, {}, 1, 1)
SIZE = ModelSize([LaneSize(slot, 100) for slot in range(8)], {"entropy": 3 * 10**6, "int4": 10**7}, 1)


def settings(steps=100, inner_steps=4, **diloco):
    return settings_of(Config(run={"steps": steps}, diloco={"inner_steps": inner_steps, **diloco}), {}, None)


def member(name, data="data", link=Link(1e9, 1e9, 0.0), paces=False, **speed):  # noqa: B008
    return Member(name, name, 0.0, "", [], Workload(data, 2, 8, None), Speed(1, link, **speed), 1, True, paces)


def founded(members, given=None):
    """The record that lets them all in at once."""
    return plan_join(RUN, RUN.origin, None, members[1:], members[0], Wish(given or settings(), {}, 0, False), SIZE)


def rows(ranges):
    return [row for span in ranges for row in range(*span)]


@given(
    st.lists(st.dictionaries(st.sampled_from("abcd"), st.tuples(st.integers(0, 9), st.integers(0, 12))), max_size=12)
)
def test_every_row_is_committed_leased_or_handed_back_exactly_once(turns):
    ledger, committed = Leases(), []
    for members in turns:
        used = {name: ranges.split(ledger.rows_of(name, "data"), count)[0] for name, (count, _) in members.items()}
        committed += [row for ranges in used.values() for row in rows(ranges)]
        ledger = ledger.struck_off({name: ranges.count(own) for name, own in used.items()})
        ledger = ledger.renewed({name: Demand("data", size) for name, (_, size) in members.items()})
        leased = [row for name in members for row in rows(ledger.rows_of(name, "data"))]
        assert len(leased) == sum(size for _, size in members.values())
        assert sorted(committed + leased + rows(ledger.returned.get("data", []))) == list(
            range(ledger.cursors.get("data", 0))
        )


def test_updates_are_weighted_by_tokens_clipped_and_left_out():
    updates = {"a": (10, 1.0), "b": (30, 1.2), "c": (40, 6.0), "d": (20, None)}
    offers = {
        name: StoredOffer(member(name), Offer(name, 4, 8, targets, 4, norm), StoredUpdate(name, "int4", []), [], [])
        for name, (targets, norm) in updates.items()
    }
    first = founded(list(map(member, updates)))
    merge = plan_merge(RUN, first.after, first, offers, SIZE).merge
    assert {name: (own.weight, own.clip) for name, own in merge.contributions.items()} == {
        "a": (0.125, 1),
        "b": (0.375, 1),
        "c": (0.5, pytest.approx(0.8)),
    }
    assert merge.refused == {"d": "it is not finite"}


@pytest.mark.parametrize("steps", [0, 1])
def test_an_island_that_took_hardly_a_step_does_not_clip_the_others(steps):
    updates = {"busy": Offer("busy", 4, 8, 10, 4, 1.0), "idle": Offer("idle", 4, 0, 0, steps, 1e-6)}
    offers = {
        name: StoredOffer(member(name), offer, StoredUpdate(name, "int4", []), [], [])
        for name, offer in updates.items()
    }
    first = founded(list(map(member, updates)))
    assert plan_merge(RUN, first.after, first, offers, SIZE).merge.weights == {"busy": 1}


def test_an_island_with_other_data_walks_its_own_order():
    leases = founded([member("a"), member("b"), member("c", data="other")]).after.leases
    assert [leases.rows_of(*key) for key in (("a", "data"), ("b", "data"), ("c", "other"))] == [
        [(0, 16)],
        [(16, 32)],
        [(0, 16)],
    ]


def test_the_delay_and_the_fragments_follow_the_link():
    def chosen(rate, steps):
        members = [member(name, link=Link(rate, rate, 0.1 * (rate < 1e9)), step_seconds=1.0) for name in "abcd"]
        return founded(members, settings(steps, 50, codec="int4")).after.chosen

    quick, slow = chosen(1e9, 1000), chosen(1e6, 100_000)
    assert (quick.fragments, quick.delay, quick.outer_momentum) == (1, 5, 0.59)
    assert slow.fragments == 4
    assert slow.exchange_s < slow.delay - 5 < 2 * slow.exchange_s
    assert slow.outer_momentum == round(0.6 * (1 - 0.2 * slow.delay / 50), 2)


def test_the_hosts_work_and_jitter_count_on_a_fast_link():
    def chosen(merge_seconds):
        members = [member(name, step_seconds=0.2, merge_seconds=merge_seconds) for name in "ab"]
        own = founded(members, settings(1000, 50)).after.chosen
        return own.fragments, own.delay

    assert [chosen(seconds) for seconds in (0.0, 0.3, 5.0)] == [(1, 5), (1, 5 + 3), (8, 5 + 5)]


def test_no_count_of_islands_downloads_over_8_bits_a_parameter():
    config = Config(model={"name": "llama3-1b"})
    spec = model_spec(config, None)
    sizes = model_size(config.diloco, spec).update_bytes
    traffic = {count: shares.traffic(sizes, "entropy", count) for count in range(2, 200)}
    assert max(8 * own.received / spec.counts.parameters for own in traffic.values()) < 8
    assert min(count for count, own in traffic.items() if own.mean_codec) == 7


@given(st.lists(st.integers(1, 100), min_size=2, max_size=70), st.integers(1, 40), st.integers(0, 99))
def test_each_lane_of_a_fragment_has_one_summer_and_the_loads_are_even(sizes, count, merges):
    lanes = [LaneSize(slot, values) for slot, values in enumerate(sizes)]
    islands = [str(number) for number in range(count)]
    summers = shares.deal(lanes, Header([], merges=merges, merged_at=[0, 0]), islands)
    assert sorted(summers) == list(range(merges % 2, len(sizes), 2))
    loads = [sum(sizes[lane] for lane in summers if summers[lane] == name) for name in islands]
    assert max(loads) - min(loads) <= max(sizes)


_STATES = st.builds(
    lambda tokens, merged, back: Header([str(tokens)], "run", tokens, merged_time=merged, rolled_back_at=back),
    *[st.integers(0, 3)] * 3,
)


@given(_STATES, _STATES)
def test_no_two_states_outrank_each_other(first, second):
    """Or two islands would replace each other's run for ever."""
    wish = Wish({}, {}, 0.0, may_replace=True)
    pairs = ((first, second), (second, first))
    assert not all(admission.outranks(wish, own, replace(RUN, origin=theirs), None) for own, theirs in pairs)


@pytest.mark.parametrize(("fragments", "delay"), [(1, 0), (1, 4), (2, 1), (2, 3)])
def test_the_schedule_sends_each_fragment_once_a_round_and_lands_it_after_the_delay(fragments, delay):
    me = member("a")
    header = founded([me], settings(8, fragments=fragments, delay=delay)).after
    schedule = MergeSchedule.at(header, 0)
    sent, landed = [], []
    for step in range(1, 8):
        schedule.add_step(me, targets=1, lr=1.0, is_waited_for=False)
        while action := schedule.next_action(me):
            own = schedule.send(1.0) if action == "send" else schedule.land(header)
            (sent if action == "send" else landed).append((step, own.fragment))
    assert sent == ([(4, 0)] if fragments == 1 else [(2, 0), (4, 1), (6, 0)])
    assert landed == [(step + delay, fragment) for step, fragment in sent if step + delay < 8]


def test_an_island_that_is_hurried_counts_its_steps_only_up_to_the_merge_of_a_shortened_round():
    me = member("a", paces=True)
    header = founded([me], settings(100, 20, delay=10)).after
    schedule = MergeSchedule.at(header, 0)
    for _ in range(20):
        schedule.add_step(me, targets=1, lr=1.0, is_waited_for=False)
    schedule.send(1.0)
    schedule.add_step(me, targets=1, lr=1.0, is_waited_for=True)
    assert (schedule.next_action(me), schedule.step) == ("land", 30)
    schedule.land(replace(header, chosen=replace(header.chosen, inner_steps=12), first_step=8))
    assert schedule.next_action(me) == "send"
    assert schedule.send(1.0).offer.step == 32


def test_a_step_that_spans_many_rounds_takes_no_steps_from_the_run_when_the_round_changes():
    me = member("a", paces=True, step_seconds=40.0)
    header = founded([me, member("b", step_seconds=1.0)], settings(100, 5, delay=0)).after
    schedule = MergeSchedule.at(header, 0)
    schedule.add_step(me, targets=1, lr=1.0, is_waited_for=False)
    assert (schedule.step, schedule.send(1.0).offer.step) == (40, 5)
    schedule.land(replace(header, chosen=replace(header.chosen, inner_steps=6), first_step=-1))
    assert schedule.send(1.0).offer.step == 11
