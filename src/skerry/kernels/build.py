"""Compiles this folder's C++ into the cache, once. It takes a few seconds."""

import ctypes
import functools
import os
import platform
import subprocess
from pathlib import Path

import torch
import xxhash

from skerry.cache import cache_dir
from skerry.errors import InputError
from skerry.storage.locks import locked, private

_HERE = Path(__file__).parent


@functools.cache
def vector_kernels() -> ctypes.CDLL:
    flags = ["-mavx2", "-mfma", "-ffp-contract=off", "-fopenmp"]
    return _library("kernels", ["matmul.cpp", "attention.cpp", "softmax.cpp"], flags)


@functools.cache
def merge_kernels() -> ctypes.CDLL:
    return _library("merge", ["merge.cpp"], ["-O3", "-ffp-contract=off", "-fno-math-errno"])


@functools.cache
def arena() -> ctypes.CDLL:
    home = Path(torch.__file__).parent
    abi = int(torch.compiled_with_cxx11_abi())
    flags = [f"-I{home / 'include'}", f"-D_GLIBCXX_USE_CXX11_ABI={abi}", f"-L{home / 'lib'}", "-lc10"]
    return _library("arena", ["arena.cpp"], flags)


def _library(name: str, sources: list[str], flags: list[str]) -> ctypes.CDLL:
    """Raises InputError, with the cause, if it cannot be built or loaded."""
    command = [os.environ.get("CXX", "g++"), "-std=c++20", "-O2", "-shared", "-fPIC"]
    texts = [(_HERE / source).read_text() for source in (*sources, "simd.h")]
    # Machines of several kinds may share a cache.
    recipe = repr([command, flags, texts, torch.__version__, platform.machine(), platform.libc_ver()])
    target = cache_dir() / f"{name}-{xxhash.xxh3_64_hexdigest(recipe.encode())}.so"
    try:
        if not target.exists():
            with locked(target.with_suffix(".lock")):
                if not target.exists():
                    _compile([*command, *(str(_HERE / source) for source in sources), *flags], target)
        return ctypes.CDLL(str(target))
    except OSError as error:
        raise InputError(f"Skerry's C++ for CPUs cannot be built and loaded: {error}") from None


def _compile(command: list[str], target: Path) -> None:
    built = private(target)
    done = subprocess.run([*command, "-o", str(built)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        reasons = [line for line in done.stderr.splitlines() if "error" in line]
        raise OSError(reasons[0] if reasons else f"{command[0]} exited with {done.returncode}")
    with open(built, "rb") as file:
        os.fsync(file.fileno())
    if target.exists():  # On a shared disk, replacing a loaded library crashes other machines.
        built.unlink()
    else:
        built.replace(target)
