"""A run's settings: the schema, and loading it from TOML and flags. Nothing here imports torch."""

from skerry.config.load import dump_config, load_config
from skerry.config.schema import Config

__all__ = ["Config", "dump_config", "load_config"]
