"""zeroband's run file and flags, and the keys of its PCCL branch."""

import re
import tomllib
from collections.abc import Iterator, Mapping

from pydantic import JsonValue

from skerry.arithmetic import ceil_div
from skerry.config.load import read_toml
from skerry.convert import zeroband_main
from skerry.convert.conversion import Conversion
from skerry.convert.zeroband_shared import CODECS, DATA, HARDWARE, YES, data, hardware, model, saving_and_logging

_OPTIMIZER: dict[str, JsonValue] = {
    "betas1": 0.9,
    "betas2": 0.95,
    "weight_decay": 0.1,
    "momentum": 0.0,
    "nesterov": False,
}
# Which of those keys each of zeroband's optimizers reads.
_OPTIMIZER_READS = {
    "adam": ("betas1", "betas2"),
    "adamw": ("betas1", "betas2", "weight_decay"),
    "sgd": ("momentum", "nesterov"),
}
_SCHEDULE: dict[str, JsonValue] = {
    "decay_type": "linear",
    "end_lr": 0.0,
    "num_warmup_steps": 0,
    "num_stable_steps": 0,
    "num_decay_steps": 0,
}
_UNUSED = ("run_id", "run_name", "wandb_resume", "metric_logger_type")
# Every setting of zeroband's, under the prefix of its table.
_DEFAULTS: dict[str, dict[str, JsonValue]] = {
    "": {
        "project": None,
        "model_name": "150M",
        "model_type": "llama3",
        "wandb": True,
        "log_level": "INFO",
        "log_all_ranks": False,
        **dict.fromkeys(_UNUSED),
    },
    "data.": DATA | {"token_bit_size": 16, "num_workers": 1},
    "train.": {"batch_size": 512},
    "train.optimizer.": {"type": "adam", **_OPTIMIZER},
    "train.outer_optimizer.": {"type": "sgd", **_OPTIMIZER},
    "train.lr_scheduler.": _SCHEDULE | {"lr": 6e-4, "num_warmup_steps": 2000, "num_decay_steps": 60000},
    "train.outer_lr_scheduler.": _SCHEDULE | {"lr": 1.0},
    "diloco.": {"inner_steps": None, "delayed_update": False, "outer_lr": 0.7, "compression": "no"},
    "hardware.": HARDWARE | {"micro_batch_size": 1, "act_ckpt": False},
    "ckpt.": {"path": None, "interval": None, "resume": None},
    "pccl.": {"ccoip_host": None},
}
_DECAYS = {"linear": "linear", "sqrt": "sqrt", "cosine": "quarter_sine"}


def _flat(values: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Each value of nested tables, with its dotted key."""
    for key, value in values.items():
        name = prefix + key.replace("-", "_")
        if isinstance(value, dict):
            yield from _flat(value, f"{name}.")
        else:
            yield name, value


def _flag_value(key: str, text: str) -> bool | int | float | str:
    """A number or a boolean where the text spells one, but a name or a path stays as typed."""
    if key.endswith(("name", "path", "project")):
        return text
    try:
        value = tomllib.loads(f"value = {text.lower()}")["value"]
    except ValueError:
        return text
    return value if isinstance(value, bool | int | float) else text


def _read(words: list[str]) -> dict[str, object]:
    """Files, with or without `@`, then flags: `--key value`, `--key=value`, `--key` and `--no-key`."""
    words = [word for word in words if word != "@"]
    files: dict[str, object] = {}
    flags: dict[str, object] = {}
    while words:
        word = words.pop(0)
        if not word.startswith("--"):
            files.update(_flat(read_toml(word.removeprefix("@"))))
            continue
        key, equals, text = word[2:].partition("=")
        key = key.replace("-", "_")
        if equals:
            flags[key] = _flag_value(key, text)
        elif words and not words[0].startswith(("--", "@")):
            flags[key] = _flag_value(key, words.pop(0))
        else:
            switch = re.sub(r"(^|\.)no_", r"\1", key)
            negated = switch != key
            flags[switch] = not negated
    return files | flags


def _optimizer_kind(old: Conversion, prefix: str) -> str:
    """Also reports the given settings that this kind does not read."""
    kind = old.choice(f"{prefix}.type", {kind: kind for kind in _OPTIMIZER_READS})
    unread = [f"{prefix}.{key}" for key in _OPTIMIZER if key not in _OPTIMIZER_READS[kind]]
    old.without_effect(f"zeroband's {kind} does not read it", *unread)
    return kind


def _inner_optimizer(old: Conversion) -> None:
    prefix = "train.optimizer"
    kind = _optimizer_kind(old, prefix)
    weight_decay = old[f"{prefix}.weight_decay"] if kind == "adamw" else 0.0
    old.set("optim", name=kind, weight_decay=weight_decay, decay_vectors=True)
    if kind == "sgd":
        old.set("optim", momentum=old[f"{prefix}.momentum"], nesterov=old[f"{prefix}.nesterov"])
    else:
        old.set("optim", betas=[old[f"{prefix}.betas1"], old[f"{prefix}.betas2"]])


def _inner_schedule(old: Conversion) -> int:
    """Returns the run's length in steps, which in zeroband is that of its schedule."""
    prefix = "train.lr_scheduler"
    warmup_steps = old[f"{prefix}.num_warmup_steps"]
    decay_steps = old[f"{prefix}.num_decay_steps"]
    steps = warmup_steps + old[f"{prefix}.num_stable_steps"] + decay_steps
    old.set("run", steps=steps)
    old.set(
        "optim",
        lr=old[f"{prefix}.lr"],
        end_lr=old[f"{prefix}.end_lr"],
        decay=old.choice(f"{prefix}.decay_type", _DECAYS),
        warmup_steps=warmup_steps,
        decay_steps=decay_steps,
    )
    return steps


def _outer_optimizer(old: Conversion, kind: str) -> None:
    prefix = "train.outer_optimizer"
    old.set("diloco", outer_lr=old["train.outer_lr_scheduler.lr"])
    if kind == "sgd":
        outer = "nesterov" if old[f"{prefix}.nesterov"] else "sgd"
        old.set("diloco", outer=outer, outer_momentum=old[f"{prefix}.momentum"])
    else:
        old.set("diloco", outer=kind, outer_momentum=old[f"{prefix}.betas1"], outer_beta2=old[f"{prefix}.betas2"])
    if kind == "adamw":
        old.set("diloco", outer_weight_decay=old[f"{prefix}.weight_decay"])

    if any(key.startswith("train.outer_") for key in old.given):
        old.without_effect("only zeroband's older branch reads it, and this run has train.outer_*", "diloco.outer_lr")
    elif "diloco.outer_lr" in old.given:
        old.set("diloco", outer="nesterov", outer_lr=old["diloco.outer_lr"], outer_momentum=0.9)
        old.note("diloco.outer_lr is of zeroband's older branch, which steps with Nesterov momentum 0.9.")


def _outer_schedule(old: Conversion, rounds: int) -> None:
    """The "steps" of zeroband's outer schedule are rounds."""
    prefix = "train.outer_lr_scheduler"
    warmup_rounds = old[f"{prefix}.num_warmup_steps"]
    decay_rounds = old[f"{prefix}.num_decay_steps"]
    rounds_left = rounds - warmup_rounds - old[f"{prefix}.num_stable_steps"]
    if warmup_rounds:
        old.set("diloco", outer_warmup_rounds=warmup_rounds)
    if decay_rounds and rounds_left > 0:
        decay = old.choice(f"{prefix}.decay_type", _DECAYS)
        old.set("diloco", outer_decay_rounds=rounds_left, outer_end_lr=old[f"{prefix}.end_lr"], outer_decay=decay)
        if rounds_left != decay_rounds:
            old.note(
                f"The outer decay starts where it did, and ends with the run: {rounds_left} rounds, not {decay_rounds}."
            )
    else:
        unused = [f"{prefix}.{key}" for key in ("decay_type", "end_lr", "num_stable_steps", "num_decay_steps")]
        old.without_effect("the outer learning rate never decays in this run", *unused)


def _diloco(old: Conversion, steps: int) -> None:
    inner = old["diloco.inner_steps"]
    if not isinstance(inner, int) or inner < 1:
        old.without_effect("without diloco.inner_steps this is one plain island", "train.outer_", "diloco.", "pccl.")
        return
    kind = _optimizer_kind(old, "train.outer_optimizer")
    old.set("diloco", inner_steps=inner, min_islands=1, fragments=1)
    old.set("diloco", codec=old.choice("diloco.compression", CODECS))
    if old.choice("diloco.delayed_update", YES):
        old.set("diloco", delay_rule="zeroband")
    else:
        old.set("diloco", delay=0)
    _outer_optimizer(old, kind)
    _outer_schedule(old, ceil_div(steps, inner))

    old.set("diloco", coordinator=old["pccl.ccoip_host"])
    if old["pccl.ccoip_host"]:
        old.note("Run `skerry coordinator` in place of the PCCL master, which it does not speak to.")
    else:
        old.note("Run this with `skerry local N`, or set diloco.store or diloco.coordinator.")


def convert(words: list[str]) -> str:
    """The run file for zeroband's files and flags."""
    given = _read(words)
    is_main = any(key.startswith(zeroband_main.OWN_KEYS) for key in given)
    tables = zeroband_main.DEFAULTS if is_main else _DEFAULTS
    defaults = {prefix + key: value for prefix, keys in tables.items() for key, value in keys.items()}
    # Any key under `monitor` is let in, to be reported as having no effect.
    defaults |= {key: None for key in given if key.startswith("monitor.")}
    old = Conversion("zeroband", given, defaults)
    if is_main:
        zeroband_main.convert(old)
        return old.text()
    model(old, "model_type", "model_name")
    old.set("data", batch_size=old["train.batch_size"], micro_batch_size=old["hardware.micro_batch_size"])
    if data(old, "model_type"):
        old.note("Paths that do not end in .bin are read as text. Set data.tokenizer to the one that you used.")
    _inner_optimizer(old)
    steps = _inner_schedule(old)
    _diloco(old, steps)
    hardware(old, "hardware", "act_ckpt")
    saving_and_logging(old, "log_all_ranks", uses_wandb=old.choice("wandb", YES))
    old.without_effect("zeroband does not use it either", *_UNUSED, "monitor.")
    return old.text()
