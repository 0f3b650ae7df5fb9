import os

import pytest

from tests.diloco.simulation import World


def check(seed):
    islands = 64 if seed % 100 == 0 else 16 if seed % 50 == 1 else 2 + seed % 5
    world = World(seed, islands, harsh=seed % 3 == 0)
    world.run()
    survivors = [process for process in world.current.values() if process.alive or process.finished]
    finished = [process.member.header for process in survivors if process.finished]
    assert finished, "no progress after the faults stopped"
    # Whoever is left over has nobody to meet: it came after the end, or was away until then.
    assert all(not p.member.live or p.finished for p in survivors), "a member hangs"

    final = max(finished, key=lambda shared: shared.tokens)
    rows, tokens, via = [], 0, final.via
    while via:
        before, plan, _ = world.commits[via]
        for entry in plan.contributions.values():
            own = [row for span in entry.rows for row in range(*span)]
            assert own == world.trained[entry.offer], "the ledger names other rows than were trained on"
            rows, tokens = rows + own, tokens + entry.tokens
        via = before.via
    assert len(rows) == len(set(rows)), "a row was committed twice"
    assert tokens == final.tokens == 8 * len(rows) == 8 * final.leases.merged("data")

    states = {
        (after.run, after.turn, after.digest) for _, plan, after in world.commits.values() if plan.fragment is not None
    }
    split = len({state[:2] for state in states}) < len(states)
    assert world.harsh or not split, "two states under one round number"
    assert len({shared.digest for shared in finished}) == 1, "more than one history survived"
    return split


MANY = [0, 1, *range(22, int(os.environ.get("SCHEDULES", 300)))]


@pytest.mark.parametrize("seeds", [range(2, 22), pytest.param(MANY, marks=pytest.mark.slow)], ids=["few", "many"])
def test_random_schedules_of_faults_leave_one_history(seeds):
    for seed in seeds:
        try:
            check(seed)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
