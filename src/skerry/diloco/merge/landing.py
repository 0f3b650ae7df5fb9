"""What a merge adds to an island's own weights, and where the residual goes that encoding left out.

With G the global weights, W the island's as sent, and q its update G - W as the others decode it:

    the residual is          the change is          for
    in the weights           G new - (G old - q)    most runs. It is part of the next update by itself
    in an error buffer       G new - W              a residual that has to decay, and runs that began with a buffer
    in an error buffer       G new - G old          zeroband's rule, by which the island went on from G old
    none, or dropped         G new - W              an exact codec, and an update that was clipped or had no weight
"""

from collections.abc import Sequence

import numpy as np

from skerry.diloco.log.header import Contribution
from skerry.diloco.merge.updates import Summand, Update, add_error, f32


class Landing:
    """Turns one lane's `Update.sent` into the change, in place, as the outer step passes over each stretch."""

    def __init__(self, update: Update, own: Contribution, error: np.ndarray | None, resets: bool) -> None:
        """`resets` stands for zeroband's rule."""
        self._codec = update.codec
        self._sent = update.sent
        self._payload = update.payload
        self._decode = update.codec.reader(update.payload, len(update.sent))
        self._own = own
        self._error = error
        self._resets = resets

    @property
    def change(self) -> np.ndarray:
        return self._sent

    def plain_summand(self, summands: Sequence[Summand]) -> int | None:
        """Which of them is this island's update, if its residual simply stays in the weights."""
        if self._error is not None or self._resets or self._own.clip < 1:
            return None
        is_own = [np.may_share_memory(summand.payload, self._payload) for summand in summands]
        return is_own.index(True) if any(is_own) else None

    def before_step(self, part: slice, weights: np.ndarray) -> None:
        """Leaves in `sent` what the change is measured from. `weights` are the global ones of that part."""
        sent = self._sent[part]
        has_residual = self._codec.memory is not None and self._own.weight > 0
        if has_residual and self._error is not None:
            self._keep_in_buffer(part, weights - sent, self._error[part])
        elif has_residual and self._own.clip == 1:
            np.subtract(weights, self._decode(part.start, part.stop), out=sent)
        if self._resets:
            sent[:] = weights

    def after_step(self, part: slice, weights: np.ndarray) -> None:
        np.subtract(weights, self._sent[part], out=self._sent[part])

    def _keep_in_buffer(self, part: slice, update: np.ndarray, error: np.ndarray) -> None:
        add_error(update, error, self._codec)
        np.subtract(update, self._decode(part.start, part.stop), out=error)
        if self._own.clip < 1:
            error *= f32(self._own.clip)
