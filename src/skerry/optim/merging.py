"""What an island's own optimizer has to allow for when its steps are merged with others'."""

from typing import NamedTuple


class Merging(NamedTuple):
    """The defaults are those of a run with no merges."""

    gain: float = 1.0
    """How many times further the outer step carries a change that all islands keep making, as weight decay is."""
    embedding_gain: float = 1.0
    muon_momentum: float = 0.9
    """Unless `optim.momentum` is set."""
