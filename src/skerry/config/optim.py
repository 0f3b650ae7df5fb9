"""The `optim` section."""

from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from skerry.config.section import Section

Decay = Literal["linear", "cosine", "sqrt", "quarter_sine", "none"]


class OptimConfig(Section):
    """The inner optimizer and its schedule: warm-up, a stable phase, then decay."""

    name: Literal["muon", "adamw", "adam", "sgd"] = "muon"
    """`muon` is Muon on the hidden matrices and AdamW on the rest."""
    lr: PositiveFloat = 3e-3
    """Peak learning rate."""
    end_lr: NonNegativeFloat = 0.0
    """Where the decay ends."""
    warmup_steps: NonNegativeInt | None = None
    """Steps of linear warm-up. Unset, 5% of the run and at most 2000."""
    decay_steps: NonNegativeInt | None = None
    """Steps of decay at the end. Unset, 40% of the run."""
    decay: Decay = "linear"
    """Shape of the decay. `quarter_sine` is what zeroband calls cosine."""
    weight_decay: NonNegativeFloat = 0.1
    """Weight decay."""
    clip: NonNegativeFloat = 1.0
    """Largest gradient norm; 0 turns clipping off."""
