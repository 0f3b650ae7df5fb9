import pytest

from tests.diloco.simulation import check_all


def test_random_schedules_of_faults_leave_one_history():
    assert check_all([*range(2, 22), 4444])["deletions"]


@pytest.mark.slow
def test_many_more_reach_the_rare_cases_too():
    seen = check_all(range(22, 422))
    assert seen.keys() >= {
        "late",
        "rounds changed",
        "rollbacks by the owner",
        "merges undone",
        "expelled",
        "means of a summer that died",
        "runs replaced",
        "logs lost",
        "snapshots loaded",
        "update deleted under a reader",
        "snapshot deleted under a reader",
    }
