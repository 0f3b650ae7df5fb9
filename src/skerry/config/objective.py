"""The `objective` section."""

from collections.abc import Iterator
from typing import Literal

from pydantic import PositiveFloat

from skerry.config.section import Section

USUAL_BETA = 0.1


class ObjectiveConfig(Section):
    """What the model learns from its data."""

    name: Literal["likelihood", "dpo"] | None = None
    """`likelihood` predicts the data's tokens, and `dpo` learns to prefer one answer of a pair. The default is `dpo`
    for data with `chosen` and `rejected` columns. With `likelihood`, only the chosen answers of such data are read."""
    beta: PositiveFloat | None = None
    """DPO's beta. The higher it is, the nearer the model stays to the one that it began as. The default is 0.1."""

    def _problems(self) -> Iterator[str]:
        if self.beta and self.name == "likelihood":
            yield "objective.beta is for DPO, and objective.name is 'likelihood'. Remove one of them."
