"""Writing safetensors one tensor at a time, hashed on the way. The library would hold a second copy of all."""

import json
import math
import os
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash

from skerry.parallel.mesh import Shape
from skerry.parallel.parts import Part

SHARDING = "DCP_SHARDING_INFO"
"""The header key under which torch.distributed.checkpoint looks for each tensor's place in the whole."""
_DTYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16", "float64": "F64", "int64": "I64"}
_DTYPES |= {"int32": "I32", "uint8": "U8", "bool": "BOOL"}


def write_tensors(
    path: Path,
    layout: Mapping[str, tuple[Shape, torch.dtype]],
    tensors: Iterable[torch.Tensor],
    metadata: dict[str, str],
) -> dict[str, Any]:
    """`tensors` come in the order of `layout`. Returns the file's size and hash, once it is on the disk."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name, (shape, dtype) in layout.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {
            "dtype": _DTYPES[str(dtype).removeprefix("torch.")],
            "shape": shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    hasher = xxhash.xxh3_128()
    with open(path, "wb") as file:
        file.write(head := struct.pack("<Q", len(text)) + text)
        hasher.update(head)
        for tensor in tensors:
            raw = tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
            file.write(raw)
            hasher.update(raw)
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": len(head) + end, "xxh3": hasher.hexdigest()}


def write_parts(path: Path, parts: Mapping[str, Part]) -> dict[str, Any]:
    places = {name: {"saved_offsets": part.box.offset} for name, part in parts.items()}
    layout = {name: (part.box.shape, part.tensor.dtype) for name, part in parts.items()}
    metadata = {SHARDING: json.dumps(places), "DCP_VERSION": "1.0"}
    return write_tensors(path, layout, (part.tensor for part in parts.values()), metadata)
