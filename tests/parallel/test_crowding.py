import os
import time

import psutil
import pytest
import torch

from skerry.parallel import crowding
from tests.command import wait_for
from tests.ranks import on_ranks


def follow_the_load(_):
    torch.set_num_threads(2)
    torch.ones(1 << 20).sum()
    assert 0 <= crowding._seconds_without_a_core() < 60
    crowding._seconds_without_a_core = lambda: 0.0
    watcher, threads = crowding.Crowding(torch.device("cpu")), psutil.Process().num_threads
    usual, cores = threads(), len(os.sched_getaffinity(0))
    for without_a_core, extra in ((0.0, 0), (60.0, cores + 1), (120.0, cores + 1), (120.0, 0)):
        crowding._seconds_without_a_core = lambda seconds=without_a_core: seconds
        watcher.check()
        time.sleep(0.05)
        wait_for(lambda extra=extra: threads() == usual + extra, timeout=20)


@pytest.mark.slow
def test_openmp_has_more_threads_than_cores_for_just_as_long_as_the_cores_are_shared():
    on_ranks(1, follow_the_load)
