"""Skerry trains one language model on islands of machines that come and go.

import skerry
skerry.train(skerry.Config(model={"name": "debug"}, run={"steps": 100}))
"""

from skerry.api import evaluate, export, generate, load_model, read_metrics, train
from skerry.config import Config
from skerry.errors import InputError, RunError
from skerry.metrics.trackers import Tracker
from skerry.version import __version__ as __version__

__all__ = [
    "Config",
    "InputError",
    "RunError",
    "Tracker",
    "evaluate",
    "export",
    "generate",
    "load_model",
    "read_metrics",
    "train",
]
