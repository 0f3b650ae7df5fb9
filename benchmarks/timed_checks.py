"""`skerry`, ending with a line of the seconds that it spent in checking updates and merges: `timed_checks.py train`."""

import sys
import time

from skerry.cli import main
from skerry.diloco.audit import Audit
from skerry.diloco.exchange_thread import ExchangeThread
from skerry.diloco.transport.transfer import Transfer

CHECKS = {Audit: ("fault", "landed", "note_global_weights"), ExchangeThread: ("_misencoded",), Transfer: ("oversized",)}
seconds = []


def timed(method):
    def call(*arguments, **options):
        started = time.perf_counter()
        answer = method(*arguments, **options)
        seconds.append(time.perf_counter() - started)
        return answer

    return call


for kind, names in CHECKS.items():
    for name in names:
        setattr(kind, name, timed(getattr(kind, name)))
status = main(sys.argv[1:])
print(sum(seconds))
sys.exit(status)
