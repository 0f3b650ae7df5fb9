"""The `optim` section."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from skerry.config.section import Section

Decay = Literal["linear", "cosine", "sqrt", "quarter_sine", "none"]
Fraction = Annotated[float, Field(ge=0, lt=1)]

# The keys that only some optimizers read, and which those are.
_READERS = {
    "betas": ("muon", "adamw", "adam"),
    "eps": ("muon", "adamw", "adam"),
    "momentum": ("muon", "sgd"),
    "nesterov": ("muon", "sgd"),
    "muon_steps": ("muon",),
}


class OptimConfig(Section):
    """Each island's own optimizer, and its learning rate schedule: a warm-up, a constant phase, and then a decay."""

    name: Literal["muon", "adamw", "adam", "sgd"] = "muon"
    """`muon` uses Muon for the hidden matrices and AdamW for the rest. A fine-tune's default is `adamw`."""
    lr: NonNegativeFloat = 3e-3
    """The peak learning rate. Muon's update is scaled to the size of AdamW's, so one value serves both. A fine-tune's
    default is 1e-4, or proportionally less above a hidden size of 576, and ten times that with LoRA.
    DPO and GRPO get 0.3 of those."""
    end_lr: NonNegativeFloat = 0.0
    """The learning rate at the end of the decay."""
    warmup_steps: NonNegativeInt | None = None
    """The number of steps of linear warm-up. The default is 5% of the run, and at most 2000."""
    decay_steps: NonNegativeInt | None = None
    """The learning rate decays over this many steps at the end of the run. The default is 40% of the run."""
    decay: Decay = "linear"
    """The shape of the decay. `quarter_sine` is what zeroband calls cosine."""
    weight_decay: NonNegativeFloat = 0.1
    """Weight decay is decoupled for `muon` and `adamw`, and added to the gradient for `adam` and `sgd`. The default is
    0 for a fine-tune, and 0.02 for any other run that begins with islands and `muon`."""
    decay_vectors: bool = False
    """Apply weight decay to norms and biases too."""
    clip: NonNegativeFloat = 1.0
    """Clip the gradient norm to this value. Set 0 to turn clipping off."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    """Adam's two betas. In a run that begins with islands the second defaults to 0.999, and with `muon` the first to
    0.6."""
    eps: PositiveFloat = 1e-8
    """Adam's epsilon."""
    momentum: Fraction | None = None
    """The momentum. The default is 0 for `sgd`. For `muon` it is 0.9, and among islands from 0.8 for a short run
    to 0.95 for a long one."""
    nesterov: bool | None = None
    """Use Nesterov momentum. The default is true for `muon` and false for `sgd`."""
    muon_steps: PositiveInt = 5
    """The number of Newton-Schulz iterations that Muon runs on each matrix."""
    z_loss: NonNegativeFloat = 0.0
    """The weight of the z-loss, which is the square of the logits' logsumexp. The logged loss leaves it out."""
    balance_loss: NonNegativeFloat | None = None
    """The weight of the load-balancing loss in a mixture of experts. The default is 0.01 for a preset, and otherwise
    the model's `router_aux_loss_coef`, or 0.001 if it has none. The logged loss leaves it out."""
    max_skipped: PositiveInt = 5
    """Stop the run after this many steps in a row whose loss or gradients are not finite."""
    spike_steps: PositiveInt = 200
    """The run has diverged if, this many steps after a spike, its loss is nearer an untrained model's than its best."""
    on_divergence: Literal["stop", "rollback", "warn"] = "stop"
    """`stop` ends a run that diverges. `rollback` resumes from the last healthy checkpoint, and skips the batches that
    led to the spike. With `warn`, a high loss never stops the run."""

    def _problems(self) -> Iterator[str]:
        changed = self.changed()
        for key, names in _READERS.items():
            if key in changed and self.name not in names:
                readers = " or ".join(names)
                yield f"optim.{key} does nothing with optim.name = {self.name!r}. Remove it, or use {readers}."
        if self.name == "sgd" and self.nesterov and not self.momentum:
            yield "optim.nesterov needs momentum. Set optim.momentum, as in 0.9."
        if self.end_lr > self.lr:
            yield f"optim.end_lr = {self.end_lr} is above optim.lr = {self.lr}. Lower it."
        if self.decay == "none" and (self.end_lr or self.decay_steps):
            key = "end_lr" if self.end_lr else "decay_steps"
            yield f"optim.{key} does nothing with optim.decay = 'none'. Remove one of them."
