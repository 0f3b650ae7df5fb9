"""A checkpoint's model as a folder that `transformers` loads."""

import json
import math
import os
import shutil
from pathlib import Path
from typing import Any

import torch

from skerry.checkpoint.files import write_tensors
from skerry.checkpoint.store import Saved
from skerry.data.tokenizer import Tokenizer, load_tokenizer
from skerry.errors import InputError, RunError
from skerry.models.registry import spec_from


def tokenizer_of(saved: Saved) -> Tokenizer | None:
    return load_tokenizer(saved.path / "tokenizer") if saved.meta["tokenizer"] else None


def hf_settings(saved: Saved, trust_remote_code: bool) -> dict[str, Any]:
    settings = spec_from(saved.meta["model"], trust_remote_code).hf_config()
    if settings["model_type"] == "llama":
        settings.setdefault("max_position_embeddings", saved.meta["config"]["data"]["seq_len"])
    tokenizer = tokenizer_of(saved)
    return settings | ({"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id} if tokenizer else {})


def export(saved: Saved, out: Path, dtype: torch.dtype, shard_bytes: float, trust_remote_code: bool = False) -> None:
    """Holds one tensor at a time. The folder appears whole, or not at all."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty. Choose a new folder for --out.")
    settings = hf_settings(saved, trust_remote_code)
    shapes = {name: saved.shape(saved.weights_key(name)) for name in saved.names("model/")}
    shards: list[list[str]] = []
    room = 0.0
    for name, shape in shapes.items():
        if (size := math.prod(shape) * dtype.itemsize) > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(name)
        room -= size
    files = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    files = files if len(files) > 1 else ["model.safetensors"]
    partial = out.resolve().with_name(f".{out.resolve().name}.{os.getpid()}")
    try:
        partial.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}. Choose another --out.") from None
    try:
        for file, names in zip(files, shards, strict=True):
            tensors = (saved.weights(name).to(dtype) for name in names)
            write_tensors(partial / file, {name: (shapes[name], dtype) for name in names}, tensors, {})
        if len(files) > 1:
            where = {name: file for file, names in zip(files, shards, strict=True) for name in names}
            total = sum(map(math.prod, shapes.values())) * dtype.itemsize
            index = {"metadata": {"total_size": total}, "weight_map": where}
            (partial / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        name = str(dtype).removeprefix("torch.")
        (partial / "config.json").write_text(json.dumps(settings | {"dtype": name, "torch_dtype": name}, indent=2))
        if tokenizer := tokenizer_of(saved):
            tokenizer.save(partial)
        partial.rename(out)
    except OSError as error:
        raise RunError(f"cannot write {out}: {error.strerror}.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
