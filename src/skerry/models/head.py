"""A model's last layer: from hidden states to logits, and to what is wanted of those."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from skerry.arithmetic import round_up
from skerry.models.adapters import RowChanges
from skerry.parallel.tensor import TensorParallel

# A GPU's fastest matmuls need rows of a multiple of 16 bytes, and do best with 128.
_NEEDED_MULTIPLE = 8
_BEST_MULTIPLE = 64


class LogProbs(NamedTuple):
    """Each is [tokens] in fp32, and 0 for a token with no target."""

    of_targets: torch.Tensor
    log_sums: torch.Tensor
    """Of the exponentials of all a token's logits."""


@dataclass(frozen=True)
class Head:
    """Logits are softcap * tanh((hidden @ weight.T + bias) / softcap), on this rank's rows of `weight`."""

    weight: torch.Tensor | None
    """None when the hidden states are the logits already."""
    vocab_size: int
    tp: TensorParallel
    bias: torch.Tensor | None = None
    softcap: float | None = None
    padding: int = 0
    """The last so many rows of `weight` are of no token."""
    changed: RowChanges | None = None
    """Of a frozen `weight`, some of whose rows are trained."""

    def aligned(self) -> "Head":
        """On a GPU, padded so that a vocabulary such as 50,257 does not get the slow kernels for unaligned rows."""
        weight = self.weight
        if weight is None or weight.is_cpu or len(weight) % _NEEDED_MULTIPLE == 0:
            return self
        return self.padded(round_up(len(weight), _BEST_MULTIPLE) - len(weight))

    def padded(self, rows: int) -> "Head":
        assert self.weight is not None
        bias = None if self.bias is None else nn.functional.pad(self.bias, (0, rows))
        return replace(self, weight=nn.functional.pad(self.weight, (0, 0, 0, rows)), bias=bias, padding=rows)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """[tokens, this rank's vocabulary] in fp32."""
        logits = hidden if self.weight is None else nn.functional.linear(hidden, self.weight, self.bias)
        if self.changed:
            logits = self.changed.added_to(logits, hidden)
        if self.padding:
            logits = logits[:, : -self.padding]
        if self.softcap:
            return torch.tanh(logits.float() / self.softcap) * self.softcap
        return logits.float()

    def log_probs(self, hidden: torch.Tensor, targets: torch.Tensor, chunk: int | None = None) -> LogProbs:
        """With a `chunk`, it holds only so many tokens' logits, and makes them again for the backward pass.

        Under TP the ranks exchange three numbers a token, and never logits.
        """
        head = self.aligned()
        if chunk is None:
            return head._log_probs(hidden, targets)
        from torch.utils.checkpoint import checkpoint

        pairs = zip(hidden.split(chunk), targets.split(chunk), strict=True)
        chunks = [checkpoint(head._log_probs, *pair, use_reentrant=False) for pair in pairs]
        return LogProbs(*map(torch.cat, zip(*chunks, strict=True)))

    def _log_probs(self, hidden: torch.Tensor, targets: torch.Tensor) -> LogProbs:
        tp = self.tp
        logits = self.logits(hidden)
        columns, mine = tp.local_ids(targets, self.vocab_size)
        picked = tp.sum(logits.gather(1, columns[:, None])[:, 0] * mine)
        # The log-sum over the whole vocabulary, from each rank's over its own slice.
        own = logits.logsumexp(1)
        top = tp.max(own).detach()
        log_sums = tp.sum((own - top).exp()).log() + top
        real = targets >= 0
        return LogProbs((picked - log_sums) * real, log_sums * real)

    def at_temperature(self, hidden: torch.Tensor, temperature: float) -> tuple[torch.Tensor, "Head"]:
        """The hidden states and the head whose logits are these over `temperature`."""
        if temperature == 1:
            return hidden, self
        bias = None if self.bias is None else self.bias / temperature
        return hidden / temperature, replace(self, bias=bias, softcap=self.softcap and self.softcap / temperature)

    def _logits_of(self, hidden: torch.Tensor, tokens: int) -> torch.Tensor:
        """The head may have more rows than the tokenizer has `tokens`."""
        logits = self.logits(hidden)
        logits[:, max(0, tokens - self.tp.span(self.vocab_size).first) :] = -torch.inf
        return logits

    def likeliest(self, hidden: torch.Tensor, tokens: int) -> torch.Tensor:
        """Each token's likeliest successor."""
        first = self.tp.span(self.vocab_size).first
        best, ids = self._logits_of(hidden, tokens).max(1)
        return self.tp.max(torch.where(best == self.tp.max(best), ids + first, 0).float()).long()

    def drawn(self, hidden: torch.Tensor, tokens: int, temperature: float, chances: torch.Tensor) -> torch.Tensor:
        """[2, tokens] in fp32: a successor for each token, and its log-probability.

        It is the one at which the probabilities add up to its `chances`, which are uniform in [0, 1). So it does not
        depend on the batch, or on how TP splits the vocabulary.
        """
        tp = self.tp
        logits = self._logits_of(hidden, tokens)
        logits = (logits - tp.max(logits.amax(1))[:, None]) / temperature
        sums = logits.exp().cumsum(1)
        totals = tp.gather_tokens(sums[None, :, -1])  # [ranks, tokens]
        ends = totals.cumsum(0)
        below = 1 - torch.finfo(torch.float32).eps  # Rounding must not lead past the last token that has any odds.
        goals = (chances * ends[-1]).minimum(below * ends[-1])
        is_mine = (ends[:-1] <= goals).sum(0) == tp.rank
        own_goals = (goals - (ends - totals)[tp.rank]).clamp(min=0).minimum(below * sums[:, -1])
        columns = torch.searchsorted(sums, own_goals[:, None], right=True).clamp(0, sums.shape[1] - 1)
        ids = columns[:, 0] + tp.span(self.vocab_size).first
        log_probs = logits.gather(1, columns)[:, 0] - ends[-1].log()
        return tp.sum(torch.stack([ids.float(), log_probs]).where(is_mine, 0))
