"""A checkpoint's model as a folder that `transformers` loads."""

import json
import math
import os
import shutil
from pathlib import Path

import torch

from skerry.checkpoint.files import write_tensors
from skerry.checkpoint.store import Saved
from skerry.data.tokenizer import Tokenizer, load_tokenizer
from skerry.errors import InputError, RunError
from skerry.models.hub import HfConfig
from skerry.models.registry import spec_from
from skerry.models.spec import ModelSpec
from skerry.parallel.mesh import Shape


def tokenizer_of(saved: Saved) -> Tokenizer | None:
    return load_tokenizer(saved.path / "tokenizer") if saved.meta["tokenizer"] else None


def hf_settings(saved: Saved, spec: ModelSpec) -> HfConfig:
    """The `config.json` of a checkpoint's export, but for its dtype."""
    settings = spec.export_config(saved.meta["config"]["data"]["seq_len"])
    if tokenizer := tokenizer_of(saved):
        settings["bos_token_id"] = tokenizer.bos_id
        settings["eos_token_id"] = tokenizer.eos_id
    return settings


def _files(shapes: dict[str, Shape], dtype: torch.dtype, shard_bytes: float) -> dict[str, list[str]]:
    """The names of the tensors in each file. A tensor of more than `shard_bytes` gets a file to itself."""
    shards: list[list[str]] = []
    room = 0.0
    for name, shape in shapes.items():
        size = math.prod(shape) * dtype.itemsize
        if size > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(name)
        room -= size
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": names for number, names in enumerate(shards, 1)}


def export(saved: Saved, out: Path, dtype: torch.dtype, shard_bytes: float, trust_remote_code: bool = False) -> None:
    """Holds one tensor at a time. The folder appears whole, or not at all."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty. Choose a new folder for --out.")
    settings = hf_settings(saved, spec_from(saved.meta["model"], trust_remote_code))
    shapes = {name: saved.shape(saved.weights_key(name)) for name in saved.names("model/")}
    files = _files(shapes, dtype, shard_bytes)
    partial = out.resolve().with_name(f".{out.resolve().name}.{os.getpid()}")
    try:
        partial.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}. Choose another --out.") from None
    try:
        for file, names in files.items():
            tensors = (saved.weights(name).to(dtype) for name in names)
            write_tensors(partial / file, {name: (shapes[name], dtype) for name in names}, tensors, {})
        if len(files) > 1:
            where = {name: file for file, names in files.items() for name in names}
            total = sum(map(math.prod, shapes.values())) * dtype.itemsize
            index = {"metadata": {"total_size": total}, "weight_map": where}
            (partial / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        dtype_name = str(dtype).removeprefix("torch.")
        settings |= {
            "dtype": dtype_name,
            "torch_dtype": dtype_name,
        }  # transformers 5 reads the first, and 4 the second.
        (partial / "config.json").write_text(json.dumps(settings, indent=2))
        if tokenizer := tokenizer_of(saved):
            tokenizer.save(partial)
        partial.rename(out)
    except OSError as error:
        raise RunError(f"cannot write {out}: {error.strerror}.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
