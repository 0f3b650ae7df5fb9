"""`skerry`, with every island fetching every update whole, however many there are: `unshared.py train ...`."""

import math
import sys

from skerry.cli import main
from skerry.diloco.log import shares

shares._LEAST_SAVING = math.inf
sys.exit(main(sys.argv[1:]))
