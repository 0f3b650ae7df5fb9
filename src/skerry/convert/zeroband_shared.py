"""The settings that zeroband's two branches have alike."""

import re

from pydantic import JsonValue

from skerry.convert.conversion import Conversion
from skerry.errors import InputError
from skerry.models.native.presets import PRESETS, preset_name

DATA: dict[str, JsonValue] = {
    "dataset_name_or_paths": None,
    "val_dataset_name_or_paths": None,
    "dataset_ratio": None,
    "seq_length": 1024,
    "sequence_packing": True,
    "fake": False,
    "max_train_samples": None,
    "max_eval_samples": None,
    "reverse_data_files": False,
    "split_by_data_rank": True,
    "data_rank": None,
    "data_world_size": None,
}
HARDWARE: dict[str, JsonValue] = {
    "reshard_after_forward": True,
    "reduce_fp32": False,
    "fsdp_cpu_offload": False,
    "torch_compile": True,
    "attn_fn": "flex",
    "log_model_hash": False,
    "torch_profiler": False,
    "memory_profiler.freq": 10,
    "memory_profiler.snapshot_dir": None,
}
CODECS = {"no": "none", "uint8": "int8"}
YES = {True: True, False: False}
_EOS_IDS = {"llama2": 2, "llama3": 128001}


def model(old: Conversion, type_key: str, name_key: str) -> None:
    family = old.choice(type_key, {"llama2": "llama2", "llama3": "llama3"})
    preset = preset_name(f"{family}-{old[name_key]}")
    if not preset:
        sizes = [name.partition("-")[2] for name in PRESETS if name.startswith(family)]
        raise InputError(f"zeroband has no {family} model {old[name_key]!r}. It has {', '.join(sizes)}.")
    old.set("model", name=preset, vocab_size=PRESETS[preset]["vocab_size"])


def _paths(old: Conversion, key: str) -> list[str]:
    return [path.strip() for path in str(old[key]).split(",")] if old[key] else []


def _source(old: Conversion, path: str, type_key: str) -> dict[str, JsonValue]:
    if path.lower().endswith(".bin"):
        bits = old["data.token_bit_size"] if "data.token_bit_size" in old.given else 16
        return {"path": path, "format": "zeroband", "token_bits": bits, "eos_id": _EOS_IDS[old[type_key]]}
    # A data set's configuration follows a colon.
    match = re.fullmatch(r"([^:]+):([\w.-]+)", path)
    return {"path": match[1], "hf_config": match[2]} if match else {"path": path}


def data(old: Conversion, type_key: str) -> bool:
    """Returns whether any of it is text."""
    old.set("data", seq_len=old["data.seq_length"])
    old.without_effect("one thread reads ahead, many times faster than a GPU trains", "data.num_workers")
    old.without_effect("sequences are shuffled by run.seed", "data.reverse_data_files")
    old.without_effect("islands are dealt sequences of their own", "data.split_by_data_rank", "data.data_")
    if old.choice("data.fake", YES):
        old.set("data", train="random")
        unread = ("dataset", "val_dataset", "token_bit_size", "max_", "sequence_packing")
        old.without_effect("data.fake replaces the files", *(f"data.{key}" for key in unread))
        return False

    paths = _paths(old, "data.dataset_name_or_paths")
    if not paths:
        raise InputError("the run names no data. Add --data.dataset_name_or_paths FILES, or --data.fake.")
    ratio = str(old["data.dataset_ratio"] or "")
    if ratio and not re.fullmatch(":".join([r"\s*\d+\.?\d*\s*"] * len(paths)), ratio):
        raise InputError(f"data.dataset_ratio = {ratio!r} needs one number for each of the {len(paths)} paths.")
    weights = [float(weight) for weight in ratio.split(":")] if ratio else [None] * len(paths)
    train = [
        _source(old, path, type_key) | {"weight": weight}
        for path, weight in zip(paths, weights, strict=True)
        if weight != 0
    ]
    val = [_source(old, path, type_key) for path in _paths(old, "data.val_dataset_name_or_paths")]
    old.set("data", train=train, val=val or None, limit=old["data.max_train_samples"])
    if not old.choice("data.sequence_packing", YES):
        old.set("data", pack=False)
    if val and isinstance(old["data.max_eval_samples"], int):
        old.set("data", val_tokens=old["data.max_eval_samples"] * old["data.seq_length"])
    else:
        old.without_effect("it needs a number, and validation data", "data.max_eval_samples")
    return any("format" not in source for source in train + val)


def hardware(old: Conversion, table: str, checkpointing: str) -> None:
    # This is true for every block, or a number N for every Nth.
    every = old[f"{table}.{checkpointing}"]
    if every:
        old.set("compute", activation_checkpoint="block")
        if every is not True:
            old.set("compute", activation_checkpoint_every=every)
    old.set(
        "compute",
        compile=old[f"{table}.torch_compile"],
        attention=old.choice(f"{table}.attn_fn", {"flex": "auto", "math": "math"}),
    )
    old.set(
        "parallel",
        reshard_after_forward=old[f"{table}.reshard_after_forward"],
        cpu_offload=old[f"{table}.fsdp_cpu_offload"],
        reduce_dtype=old.choice(f"{table}.reduce_fp32", {True: "fp32", False: "bf16"}),
    )
    if any(key.startswith(f"{table}.memory_profiler.") for key in old.given):
        old.set(
            "profile",
            snapshot_every=old[f"{table}.memory_profiler.freq"],
            snapshot_dir=old[f"{table}.memory_profiler.snapshot_dir"],
        )
    if old.choice(f"{table}.torch_profiler", YES):
        old.set("profile", torch=True)
    if old.choice(f"{table}.log_model_hash", YES):
        old.set("log", diagnostics=["hash"])


def saving_and_logging(old: Conversion, all_ranks_key: str, uses_wandb: bool) -> None:
    old.set("run", dir=old["ckpt.path"])
    old.set("checkpoint", every=old["ckpt.interval"])
    old.without_effect("zeroband's checkpoints do not load. Export one, and give it as model.name", "ckpt.resume")

    level = str(old["log_level"]).lower()
    level = {"notset": "debug", "critical": "error"}.get(level, level)
    old.set("log", project=old["project"], level=level, all_ranks=old[all_ranks_key], every=1)
    if uses_wandb:
        old.set("log", trackers=["wandb"])
