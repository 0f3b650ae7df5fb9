"""Writing safetensors one tensor at a time, hashed on the way. The library would hold a second copy of all."""

import json
import math
import os
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
import xxhash

from skerry.arithmetic import round_up
from skerry.checkpoint.format.manifest import FileFacts
from skerry.parallel.mesh import Shape
from skerry.parallel.parts import Part

SHARDING = "DCP_SHARDING_INFO"
"""The header key under which torch.distributed.checkpoint looks for each tensor's place in the whole."""
DTYPES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float64: "F64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.bool: "BOOL",
}


def _header(layout: Mapping[str, tuple[Shape, torch.dtype]], metadata: dict[str, str]) -> bytes:
    """All that comes before the first tensor: the length of some JSON, and that JSON."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    start = 0
    for name, (shape, dtype) in layout.items():
        end = start + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": DTYPES[dtype], "shape": shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries).encode()
    text = text.ljust(round_up(len(text), 8))  # So that the tensors start aligned.
    return struct.pack("<Q", len(text)) + text


def write_tensors(
    path: Path,
    layout: Mapping[str, tuple[Shape, torch.dtype]],
    tensors: Iterable[torch.Tensor],
    metadata: dict[str, str],
) -> FileFacts:
    """`tensors` come in the order of `layout`. Returns the file's size and hash, once it is on the disk."""
    header = _header(layout, metadata)
    tensor_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())
    hasher = xxhash.xxh3_128()
    with open(path, "wb") as file:
        file.write(header)
        hasher.update(header)
        for tensor in tensors:
            flat = tensor.cpu().contiguous().view(-1)
            raw = flat.view(torch.uint8).numpy().data  # As bytes, since NumPy has no bfloat16.
            file.write(raw)
            hasher.update(raw)
        file.flush()
        os.fsync(file.fileno())
    return FileFacts(bytes=len(header) + tensor_bytes, xxh3=hasher.hexdigest())


def write_parts(path: Path, parts: Mapping[str, Part]) -> FileFacts:
    """One rank's parts, as a file of torch.distributed.checkpoint's sharded safetensors."""
    places = {name: {"saved_offsets": part.box.offset} for name, part in parts.items()}
    layout = {name: (part.box.shape, part.tensor.dtype) for name, part in parts.items()}
    metadata = {SHARDING: json.dumps(places), "DCP_VERSION": "1.0"}
    return write_tensors(path, layout, (part.tensor for part in parts.values()), metadata)
