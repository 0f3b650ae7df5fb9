"""The `log` section."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from skerry.config.section import Section


class LogConfig(Section):
    """What is measured and where it goes."""

    every: PositiveInt = 10
    """Steps between lines of metrics. The first and the last step are always logged."""
    eval_every: NonNegativeInt = 0
    """Steps between validations; 0 validates only at the end."""
    trackers: list[Literal["jsonl", "csv", "tensorboard", "wandb", "mlflow"]] = []
    """Where metrics go besides `metrics.jsonl`."""
    level: Literal["debug", "info", "warning", "error"] = "info"
    """The least serious messages to show."""
    all_ranks: bool = False
    """Show messages from every rank, not only the first."""
