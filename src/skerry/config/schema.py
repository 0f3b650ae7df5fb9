"""The whole config: its sections."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import Field, ValidationError

from skerry.config.checkpoint import CheckpointConfig
from skerry.config.complaints import complaint, keys_of
from skerry.config.compute import ComputeConfig, ParallelConfig
from skerry.config.data import DataConfig
from skerry.config.diloco import DilocoConfig
from skerry.config.log import LogConfig, ProfileConfig
from skerry.config.lora import LoraConfig
from skerry.config.model import ModelConfig
from skerry.config.objective import ObjectiveConfig
from skerry.config.optim import OptimConfig
from skerry.config.run import RunConfig
from skerry.config.section import Section


class Config(Section):
    """One island's settings. A section may be given as a dict."""

    run: RunConfig = Field(default_factory=RunConfig)
    model: ModelConfig = Field(default_factory=ModelConfig)
    lora: LoraConfig = Field(default_factory=LoraConfig)
    data: DataConfig = Field(default_factory=DataConfig)
    objective: ObjectiveConfig = Field(default_factory=ObjectiveConfig)
    optim: OptimConfig = Field(default_factory=OptimConfig)
    parallel: ParallelConfig = Field(default_factory=ParallelConfig)
    compute: ComputeConfig = Field(default_factory=ComputeConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    diloco: DilocoConfig = Field(default_factory=DilocoConfig)
    log: LogConfig = Field(default_factory=LogConfig)
    profile: ProfileConfig = Field(default_factory=ProfileConfig)

    if not TYPE_CHECKING:  # Type checkers keep the signature that the fields give.

        def __init__(self, /, **sections: object) -> None:
            """Raises one InputError, with a line for each bad key."""
            try:
                super().__init__(**sections)
            except ValidationError as error:
                raise complaint(error, keys_of(Config)) from None

    @property
    def run_name(self) -> str:
        return self.log.name or Path(self.run.dir).resolve().name

    def replace(self, **sections: Mapping[str, object]) -> Self:
        """A validated copy with some keys changed: `config.replace(run={"seed": 1})`."""
        values = self.model_dump(exclude_unset=True)  # Some defaults follow other keys.
        for name, keys in sections.items():
            values[name] = {**values.get(name, {}), **keys}
        return type(self)(**values)
