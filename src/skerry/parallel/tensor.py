"""Tensor parallelism: a rank holds its slice of each weight as a plain tensor, and calls these where slices meet."""

import torch

from skerry.parallel.peers import Peers


class TensorParallel(Peers):
    def share(self, x: torch.Tensor) -> torch.Tensor:
        """Marks a tensor that all ranks have as used with a slice of a weight."""
        return self._run(x, "same", "sum")

    def gather_features(self, x: torch.Tensor) -> torch.Tensor:
        return self._run(x.movedim(-1, 0), "gather", "own").movedim(0, -1).contiguous()

    def own_features(self, x: torch.Tensor) -> torch.Tensor:
        return self._run(x.movedim(-1, 0), "own", "gather").movedim(0, -1)

    def local_ids(self, ids: torch.Tensor, vocab_size: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Ids as rows of this rank's slice of the vocabulary, and which of them really lie in it."""
        first, length = self.span(vocab_size)
        local = ids - first
        return local.clamp(0, length - 1), (local >= 0) & (local < length)
