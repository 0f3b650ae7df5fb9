"""A run as far as it is known before it starts, for the commands that do not train."""

import glob
import logging
import math
import os
from contextlib import closing, suppress

from skerry.arithmetic import ceil_div
from skerry.config import Config
from skerry.config.defaults import with_defaults_of_its_run
from skerry.config.run import RunConfig
from skerry.data.sampling.corpus import Corpus
from skerry.data.sampling.sizing import sizing_of
from skerry.data.sources.inputs import Inputs, tokens_to_hold
from skerry.data.tokens.tokenizer import load_tokenizer
from skerry.errors import InputError
from skerry.fitting import shortage
from skerry.fitting.choice import Option, fastest_within, options_of
from skerry.fitting.memory import Device, Footprint
from skerry.models.registry import model_spec, with_adapter_settings
from skerry.models.spec import ModelSpec
from skerry.parallel.budget import repays_compiling
from skerry.parallel.mesh import Mesh

log = logging.getLogger(__name__)


def planned_model(config: Config, ranks: int = 1) -> tuple[Config, ModelSpec]:
    """The config with the defaults of its kind of run, and its model."""
    config = with_adapter_settings(config)
    spec = model_spec(config, None if config.model.vocab_size else known_vocabulary(config))
    config = with_defaults_of_its_run(config, spec.dim if spec.weights else None)
    given = config.data.model_fields_set
    if spec.is_fine_tuned(config) and "train" in given and not {"seq_len", "batch_size"} <= given:
        config = _sized(config, spec, max(1, ranks // (config.parallel.cp * config.parallel.tp)))
    return config.replace(data={"batch_size": config.data.batch_size}), spec


def known_vocabulary(config: Config) -> int | None:
    """The tokenizer's number of tokens, if the config names it or data on this machine settles it."""
    if config.data.tokenizer:
        return tokens_to_hold(config.model, load_tokenizer(config.data.tokenizer))
    if _has_its_data_here(config):
        with suppress(InputError):  # The validation data may be elsewhere.
            return Inputs(config).vocab_size
    return None


def _has_its_data_here(config: Config) -> bool:
    """A config that names no data is taken for a sketch, and not for a run on the built-in text."""
    paths = [path for source in config.data.sources("train") for path in source.paths]
    return "train" in config.data.model_fields_set and all(
        path == "builtin" or any(glob.iglob(os.path.expanduser(path), recursive=True)) for path in paths
    )


def _sized(config: Config, spec: ModelSpec, data_ranks: int) -> Config:
    """This tokenises local files, into the cache that the run will use."""
    if _has_its_data_here(config):
        sizing = sizing_of(config, spec, None, data_ranks)
        with closing(Corpus(config, Inputs(config), 1 << 31, {}, quiet=True, sizing=sizing)) as corpus:
            return corpus.config
    log.warning(
        "a fine-tune's data.seq_len and data.batch_size follow its data, which is not on this machine. "
        "These figures are for %d x %d tokens a step.", config.data.batch_size, config.data.seq_len,
    )  # fmt: skip
    return config


def steps_by_config(run: RunConfig, tokens_per_step: int) -> int | None:
    """None for a length in epochs, which only the data could turn into steps."""
    if run.step_limit:
        return run.step_limit
    if run.tokens:
        return ceil_div(run.tokens, tokens_per_step)
    return None


def footprint_of(config: Config, spec: ModelSpec, device: Device, ranks: int) -> Footprint:
    """A run whose length only its data could tell is taken for a long one."""
    tokens = config.data.batch_size * config.data.seq_len
    steps = steps_by_config(config.run, tokens)
    flops = math.inf if steps is None else spec.counts.flops(tokens * steps, attended=0) / ranks
    return Footprint(config, spec, device, repays_compiling(config, flops, device.is_cpu))


def likely_choice(config: Config, footprint: Footprint, mesh: Mesh) -> Option:
    """What the next job would choose, with any record of a shortage in its run folder."""
    options = options_of(config, footprint, mesh)
    if record := shortage.read(config):
        options = record.leaves(options, config, footprint.device)
    return fastest_within(options, footprint.device.usable)
