"""`skerry`, with each step drawn out to a given time, as a stand-in for a GPU's: `slowed.py SECONDS train ...`."""

import sys
import time

from skerry.cli import main
from skerry.run.step import Stepper

step = Stepper.step


def slowed(*arguments):
    ends = time.monotonic() + float(sys.argv[1])
    result = step(*arguments)
    time.sleep(max(0, ends - time.monotonic()))
    return result


Stepper.step = slowed
sys.exit(main(sys.argv[2:]))
