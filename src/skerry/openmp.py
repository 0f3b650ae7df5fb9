"""How torch's CPU threads wait for each other. OpenMP reads this once, when torch is imported."""

import os


def yield_when_waiting() -> None:
    """Has a waiting thread sleep after some microseconds, in this process and those that it starts.

    By default it spins for milliseconds. Beside another busy process it then holds the very core that the thread
    it waits for needs, and two threads are several times slower than one.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "300")
