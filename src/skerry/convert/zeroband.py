"""zeroband's run file and flags."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from skerry.config.load import read_toml
from skerry.convert.conversion import Conversion
from skerry.errors import InputError
from skerry.models.native.presets import PRESETS, preset_name

_OPTIMIZER = {"betas1": 0.9, "betas2": 0.95, "weight_decay": 0.1, "momentum": 0.0, "nesterov": False}
_SCHEDULE = {
    "decay_type": "linear",
    "end_lr": 0.0,
    "num_warmup_steps": 0,
    "num_stable_steps": 0,
    "num_decay_steps": 0,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "": {"project": None, "model_name": "150M", "model_type": "llama3", "wandb": True, "log_level": "INFO"}
    | {"log_all_ranks": False, **dict.fromkeys(("run_id", "run_name", "wandb_resume", "metric_logger_type"))},
    "data.": {"dataset_name_or_paths": None, "dataset_ratio": None, "seq_length": 1024, "token_bit_size": 16}
    | {"fake": False, "num_workers": 1},
    "train.": {"batch_size": 512},
    "train.optimizer.": {"type": "adam", **_OPTIMIZER},
    "train.outer_optimizer.": {"type": "sgd", **_OPTIMIZER},
    "train.lr_scheduler.": _SCHEDULE | {"lr": 6e-4, "num_warmup_steps": 2000, "num_decay_steps": 60000},
    "train.outer_lr_scheduler.": _SCHEDULE | {"lr": 1.0},
    "diloco.": {"inner_steps": None, "delayed_update": False, "outer_lr": 0.7, "compression": "no"},
    "hardware.": {
        "micro_batch_size": 1,
        "act_ckpt": False,
        "reshard_after_forward": True,
        "reduce_fp32": False,
    }
    | {"fsdp_cpu_offload": False, "torch_compile": True, "attn_fn": "flex", "log_model_hash": False},
    "hardware.memory_profiler.": {"freq": 10, "snapshot_dir": None},
    "ckpt.": {"path": None, "interval": None, "resume": None},
    "pccl.": {"ccoip_host": None},
}
_DECAYS = {"linear": "linear", "sqrt": "sqrt", "cosine": "quarter_sine"}
_YES = {True: True, False: False}


def _flat(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        name = prefix + key.replace("-", "_")
        yield from _flat(value, f"{name}.") if isinstance(value, dict) else [(name, value)]


def _read(words: list[str]) -> dict[str, Any]:
    """Files, with or without `@`, then flags: `--key value`, `--key=value`, `--key` and `--no-key`."""
    files, flags, words = dict[str, Any](), dict[str, Any](), [word for word in words if word != "@"]
    while words:
        if not (word := words.pop(0)).startswith("--"):
            files |= dict(_flat(read_toml(word.removeprefix("@"))))
            continue
        key, equals, text = word[2:].partition("=")
        if not equals and words and not words[0].startswith(("--", "@")):
            equals, text = "=", words.pop(0)
        key, value = key.replace("-", "_"), text
        with suppress(ValueError):
            value = tomllib.loads(f"value = {text.lower()}")["value"]
        if equals:
            flags[key] = (
                value if isinstance(value, int | float) and not key.endswith(("name", "path", "project")) else text
            )
        else:
            plain = re.sub(r"(^|\.)no_", r"\1", key)
            flags[plain] = plain == key
    return files | flags


def _data(old: Conversion) -> None:
    family = old.choice("model_type", {"llama2": "llama2", "llama3": "llama3"})
    preset = preset_name(f"{family}-{old['model_name']}")
    if not preset:
        sizes = [name.partition("-")[2] for name in PRESETS if name.startswith(family)]
        raise InputError(f"zeroband has no {family} model {old['model_name']!r}. It has {', '.join(sizes)}.")
    old.set("model", name=preset, vocab_size=PRESETS[preset]["vocab_size"])
    old.set("data", seq_len=old["data.seq_length"], batch_size=old["train.batch_size"])
    old.set("data", micro_batch_size=old["hardware.micro_batch_size"])
    old.without_effect("one thread reads ahead, many times faster than a GPU trains", "data.num_workers")
    if old.choice("data.fake", _YES):
        old.set("data", train="random")
        old.without_effect("data.fake replaces the files", "data.dataset", "data.token_bit_size")
        return
    if not old["data.dataset_name_or_paths"]:
        raise InputError("the run names no data. Add --data.dataset_name_or_paths FILES, or --data.fake.")
    paths = [path.strip() for path in str(old["data.dataset_name_or_paths"]).split(",")]
    ratio = str(old["data.dataset_ratio"] or "")
    if ratio and not re.fullmatch(":".join([r"\s*\d+\.?\d*\s*"] * len(paths)), ratio):
        raise InputError(f"data.dataset_ratio = {ratio!r} needs one number for each of the {len(paths)} paths.")
    weights = [float(weight) for weight in ratio.split(":")] if ratio else [None] * len(paths)
    reading = {
        "format": "zeroband",
        "token_bits": old["data.token_bit_size"],
        "eos_id": 2 if family == "llama2" else 128001,
    }
    sources = [
        {"path": path, "weight": weight} | (reading if path.lower().endswith(".bin") else {})
        for path, weight in zip(paths, weights, strict=True)
        if weight != 0
    ]
    old.set("data", train=sources)
    if any("format" not in source for source in sources):
        old.note("Paths that do not end in .bin are read as text. Set data.tokenizer to the one that you used.")


def _optimizer(old: Conversion, prefix: str) -> tuple[str, dict[str, Any]]:
    """The optimizer's kind, and those of its settings that act in that kind."""
    kind = old.choice(f"{prefix}.type", {kind: kind for kind in ("adam", "adamw", "sgd")})
    used = ["momentum", "nesterov"] if kind == "sgd" else ["betas1", "betas2", *["weight_decay"] * (kind == "adamw")]
    old.without_effect(f"zeroband's {kind} does not read it", *(f"{prefix}.{k}" for k in _OPTIMIZER if k not in used))
    return kind, {key: old[f"{prefix}.{key}"] for key in used}


def _inner(old: Conversion) -> int:
    kind, own = _optimizer(old, "train.optimizer")
    old.set("optim", name=kind, weight_decay=own.get("weight_decay", 0.0), decay_vectors=True)
    old.set("optim", **(own if kind == "sgd" else {"betas": [own["betas1"], own["betas2"]]}))
    schedule = {key: old[f"train.lr_scheduler.{key}"] for key in (*_SCHEDULE, "lr")}
    steps = sum(count for key, count in schedule.items() if key.startswith("num_"))
    old.set("run", steps=steps)
    old.set(
        "optim",
        lr=schedule["lr"],
        end_lr=schedule["end_lr"],
        decay=old.choice("train.lr_scheduler.decay_type", _DECAYS),
    )
    old.set("optim", warmup_steps=schedule["num_warmup_steps"], decay_steps=schedule["num_decay_steps"])
    return steps


def _outer(old: Conversion, steps: int) -> None:
    inner = old["diloco.inner_steps"]
    if not isinstance(inner, int) or inner < 1:
        old.without_effect("without diloco.inner_steps this is one plain island", "train.outer_", "diloco.", "pccl.")
        return
    kind, own = _optimizer(old, "train.outer_optimizer")
    old.set("diloco", inner_steps=inner, min_islands=1, fragments=1, outer_lr=old["train.outer_lr_scheduler.lr"])
    old.set("diloco", codec=old.choice("diloco.compression", {"no": "none", "uint8": "int8"}))
    old.set(
        "diloco",
        **({"delay_rule": "zeroband"} if old.choice("diloco.delayed_update", _YES) else {"delay": 0}),
    )
    if kind == "sgd":
        old.set("diloco", outer="nesterov" if own["nesterov"] else "sgd", outer_momentum=own["momentum"])
    else:
        old.set(
            "diloco",
            outer=kind,
            outer_momentum=own["betas1"],
            outer_beta2=own["betas2"],
            outer_weight_decay=own.get("weight_decay"),
        )
    if any(key.startswith("train.outer_") for key in old.given):
        old.without_effect("only zeroband's older branch reads it, and this run has train.outer_*", "diloco.outer_lr")
    elif "diloco.outer_lr" in old.given:
        old.set("diloco", outer="nesterov", outer_lr=old["diloco.outer_lr"], outer_momentum=0.9)
        old.note("diloco.outer_lr is of zeroband's older branch, which steps with Nesterov momentum 0.9.")

    schedule = {key: old[f"train.outer_lr_scheduler.{key}"] for key in _SCHEDULE}
    left = -(-steps // inner) - schedule["num_warmup_steps"] - schedule["num_stable_steps"]
    old.set("diloco", outer_warmup_rounds=schedule["num_warmup_steps"] or None)
    if schedule["num_decay_steps"] and left > 0:
        decay = old.choice("train.outer_lr_scheduler.decay_type", _DECAYS)
        old.set("diloco", outer_decay_rounds=left, outer_end_lr=schedule["end_lr"], outer_decay=decay)
        if left != schedule["num_decay_steps"]:
            old.note(
                f"The outer decay starts where it did, and ends with the run: "
                f"{left} rounds, not {schedule['num_decay_steps']}."
            )
    else:
        unused = ("decay_type", "end_lr", "num_stable_steps", "num_decay_steps")
        old.without_effect(
            "the outer rate never decays in this run", *(f"train.outer_lr_scheduler.{k}" for k in unused)
        )
    old.set("diloco", coordinator=old["pccl.ccoip_host"])
    old.note(
        "Run `skerry coordinator` in place of the PCCL master, which it does not speak to."
        if old["pccl.ccoip_host"]
        else "Run this with `skerry local N`, or set diloco.coordinator."
    )


def _machine(old: Conversion) -> None:
    every = old["hardware.act_ckpt"]
    if every:
        old.set(
            "compute",
            activation_checkpoint="block",
            activation_checkpoint_every=None if every is True else every,
        )
    old.set(
        "compute",
        compile=old["hardware.torch_compile"],
        attention=old.choice("hardware.attn_fn", {"flex": "auto", "math": "math"}),
    )
    old.set(
        "parallel",
        reshard_after_forward=old["hardware.reshard_after_forward"],
        cpu_offload=old["hardware.fsdp_cpu_offload"],
    )
    old.set("parallel", reduce_dtype=old.choice("hardware.reduce_fp32", {True: "fp32", False: "bf16"}))
    if any(key.startswith("hardware.memory_profiler.") for key in old.given):
        old.set(
            "profile",
            snapshot_every=old["hardware.memory_profiler.freq"],
            snapshot_dir=old["hardware.memory_profiler.snapshot_dir"],
        )
    old.set("run", dir=old["ckpt.path"])
    old.set("checkpoint", every=old["ckpt.interval"])
    old.without_effect("zeroband's checkpoints do not load. Export one, and give it as model.name", "ckpt.resume")
    level = str(old["log_level"]).lower()
    old.set("log", project=old["project"], level={"notset": "debug", "critical": "error"}.get(level, level))
    old.set(
        "log",
        all_ranks=old["log_all_ranks"],
        trackers=["wandb"] if old.choice("wandb", _YES) else None,
        every=1,
    )
    old.set("log", diagnostics=["hash"] if old.choice("hardware.log_model_hash", _YES) else None)
    old.without_effect(
        "zeroband does not use it either",
        "run_id",
        "run_name",
        "wandb_resume",
        "metric_logger_type",
        "monitor.",
    )


def convert(words: list[str]) -> str:
    given = _read(words)
    defaults = {prefix + key: value for prefix, keys in _DEFAULTS.items() for key, value in keys.items()}
    old = Conversion("zeroband", given, defaults | {key: None for key in given if key.startswith("monitor.")})
    _data(old)
    _outer(old, _inner(old))
    _machine(old)
    return old.text()
