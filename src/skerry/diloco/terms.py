"""What an island brings to a run: the settings that must agree, and the checks that need no network."""

import math

from skerry.config import Config
from skerry.config.run import DEFAULT_STEPS
from skerry.diloco.lanes import lanes_of
from skerry.diloco.lighthouse import require_torchft
from skerry.diloco.secret import endpoint
from skerry.diloco.shared import Terms
from skerry.errors import InputError
from skerry.models.spec import ModelSpec

STRUCTURE = ("diloco.inner_steps", "diloco.fragments", "diloco.delay_rule", "diloco.outer")
"""A checkpoint that was written with other values for these starts its rounds afresh."""
_AGREED = ("inner_steps", "outer", "codec", "topk", "fragments", "delay", "follow_links")


def step_limit(config: Config) -> int | None:
    run = config.run
    return run.steps or (None if run.tokens or run.epochs else DEFAULT_STEPS)


def token_limit(config: Config, rows_per_epoch: int | None) -> int | None:
    run = config.run
    by_epochs = run.epochs and rows_per_epoch and math.ceil(run.epochs * rows_per_epoch) * config.data.seq_len
    return min((int(limit) for limit in (run.tokens, by_epochs) if limit), default=None)


def terms_of(config: Config, spec: ModelSpec, tokenizer: str | None) -> Terms:
    """`tokenizer` is its fingerprint."""
    diloco = config.diloco.model_dump(exclude_none=True)
    return {
        "data.tokenizer": tokenizer or "none",
        **{f"model.{key}": value for key, value in spec.describe().items() if key != "code_from"},
        "run.steps": step_limit(config),
        "run.tokens": config.run.tokens,
        "run.epochs": config.run.epochs,
        **{f"diloco.{key}": value for key, value in diloco.items() if key.startswith(_AGREED)},
    }


def check_islands(config: Config, spec: ModelSpec) -> None:
    diloco = config.diloco
    if not diloco.coordinator:
        if changed := [key for key in diloco.changed() if key != "island"]:
            raise InputError(
                f"diloco.{changed[0]} does nothing on one plain island. "
                "Set diloco.coordinator, use `skerry local N`, or remove it."
            )
        return
    require_torchft()
    endpoint(diloco)
    if count := diloco.fragments:
        slots = {lane.slot for lane in lanes_of(spec)}
        most = next(n for n in range(count, 0, -1) if len({slot % n for slot in slots}) == n)
        if most < count:
            raise InputError(f"diloco.fragments = {count} is more than this model has parts. Use {most} or fewer.")
