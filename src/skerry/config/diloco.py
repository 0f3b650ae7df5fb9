"""The `diloco` section."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from skerry.config.optim import Decay
from skerry.config.section import Section

Fraction = Annotated[float, Field(ge=0, lt=1)]
Codec = Literal["none", "bf16", "int8", "int4", "topk"]


class DilocoConfig(Section):
    """How islands merge. Keys left unset are chosen when the run starts, logged, and agreed on."""

    coordinator: str | None = None
    """`HOST:PORT` of `skerry coordinator`. Unset means one plain island."""
    island: str | None = None
    """This island's name."""
    min_islands: PositiveInt = 2
    """Islands that must be present to start."""
    inner_steps: PositiveInt = 50
    """Steps in a round."""
    outer: Literal["nesterov", "sgd", "adam", "adamw"] = "nesterov"
    """The outer optimizer."""
    outer_lr: PositiveFloat | None = None
    """Peak outer learning rate."""
    outer_momentum: Fraction | None = None
    """Outer momentum, or Adam's first beta."""
    outer_beta2: Fraction = 0.95
    """Outer Adam's second beta."""
    outer_weight_decay: NonNegativeFloat = 0.0
    """Outer weight decay; decoupled for `adamw`."""
    outer_end_lr: NonNegativeFloat = 0.0
    """Where the outer decay ends."""
    outer_warmup_rounds: NonNegativeInt = 0
    """Rounds of outer warm-up."""
    outer_decay_rounds: NonNegativeInt = 0
    """Rounds of outer decay at the end."""
    outer_decay: Decay = "linear"
    """Shape of the outer decay."""
    codec: Codec = "int4"
    """How updates are compressed. `uint8` is another name for `int8`."""
    fragments: PositiveInt | None = None
    """Parts of the model that fall due at staggered steps."""
    delay: NonNegativeInt | None = None
    """Steps between sending a fragment and landing its result, up to `inner_steps`."""
    delay_rule: Literal["carried", "zeroband"] = "carried"
    """`carried` keeps the work done while a result travels; `zeroband` resets to the global weights."""
    stall_timeout: PositiveFloat = 30.0
    """Seconds without progress before an exchange is given up."""

    @field_validator("codec", mode="before")
    @classmethod
    def _codec_alias(cls, value: object) -> object:
        return "int8" if value == "uint8" else value

    @model_validator(mode="after")
    def _fits_a_round(self) -> Self:
        if self.delay is not None and self.delay > self.inner_steps:
            raise ValueError(
                f"diloco.delay = {self.delay} is more than a round. Use {self.inner_steps} or less."
            )
        return self
