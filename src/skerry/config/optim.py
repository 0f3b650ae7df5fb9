"""The `optim` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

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
    """The inner optimizer and its schedule: warm-up, a stable phase, then decay."""

    name: Literal["muon", "adamw", "adam", "sgd"] = "muon"
    """`muon` is Muon on the hidden matrices and AdamW on the rest. Pretrained weights get `adamw`."""
    lr: NonNegativeFloat = 3e-3
    """Peak learning rate. Muon's update is scaled to AdamW's size, so one rate serves both. Pretrained weights
    get 1e-4, or less in proportion above a width of 576; with LoRA, ten times that."""
    end_lr: NonNegativeFloat = 0.0
    """Where the decay ends."""
    warmup_steps: NonNegativeInt | None = None
    """Steps of linear warm-up. Unset, 5% of the run and at most 2000."""
    decay_steps: NonNegativeInt | None = None
    """Steps of decay at the end. Unset, 40% of the run."""
    decay: Decay = "linear"
    """Shape of the decay. `quarter_sine` is what zeroband calls cosine."""
    weight_decay: NonNegativeFloat = 0.1
    """Decoupled for `muon` and `adamw`; added to the gradient for `adam` and `sgd`. Pretrained weights
    get 0, and otherwise a run that begins with islands and `muon` gets 0.02."""
    decay_vectors: bool = False
    """Apply weight decay to norms and biases too."""
    clip: NonNegativeFloat = 1.0
    """Largest gradient norm; 0 turns clipping off."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    """Adam's two decay rates. A run that begins with islands and `muon` gets 0.987 for the second."""
    eps: PositiveFloat = 1e-8
    """Adam's epsilon."""
    momentum: Fraction | None = None
    """Unset, 0 for `sgd`, and for `muon` 0.9, or 0.8 in a run that begins with islands."""
    nesterov: bool | None = None
    """Nesterov momentum. Unset, true for `muon` and false for `sgd`."""
    muon_steps: PositiveInt = 5
    """Newton-Schulz iterations for each matrix."""
    z_loss: NonNegativeFloat = 0.0
    """Weight of the squared log-partition in the objective. The logged loss leaves it out."""
    balance_loss: NonNegativeFloat | None = None
    """Weight of the loss that spreads a row's tokens evenly over the experts. Unset, the model's own
    `router_aux_loss_coef`, or 0.001 if it has none; a preset has 0.01. The logged loss leaves it out."""
    max_skipped: PositiveInt = 5
    """Non-finite steps in a row that stop the run."""
    spike_steps: PositiveInt = 200
    """Steps in which a loss that has spiked must come halfway back from an untrained model's."""
    on_divergence: Literal["stop", "rollback", "warn"] = "stop"
    """`rollback` goes on from the last healthy checkpoint, and skips the batches that led to the spike."""

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        changed = self.changed()
        problems = [
            f"optim.{key} does nothing with optim.name = {self.name!r}. Remove it, or use {' or '.join(names)}."
            for key, names in _READERS.items()
            if key in changed and self.name not in names
        ]
        if self.name == "sgd" and self.nesterov and not self.momentum:
            problems.append("optim.nesterov needs momentum. Set optim.momentum, as in 0.9.")
        if self.end_lr > self.lr:
            problems.append(f"optim.end_lr = {self.end_lr} is above optim.lr = {self.lr}. Lower it.")
        if self.decay == "none" and (self.end_lr or self.decay_steps):
            key = "end_lr" if self.end_lr else "decay_steps"
            problems.append(f"optim.{key} does nothing with optim.decay = 'none'. Remove one of them.")
        if problems:
            raise ValueError("\nerror: ".join(problems))
        return self
