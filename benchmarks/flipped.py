"""`skerry`, with an encoder that flips the sign of every update: `flipped.py train ...`."""

import sys

from skerry.cli import main
from skerry.diloco.merge import state

encode_update = state.encode_update
state.encode_update = lambda codec, weights, sent, error: encode_update(codec, weights, 2 * weights - sent, error)
sys.exit(main(sys.argv[1:]))
