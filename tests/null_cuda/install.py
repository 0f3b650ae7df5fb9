"""Installs a CUDA build of torch beside the tests' own, and builds null.c in place of all its NVIDIA libraries.

It needs only the standard library, gcc and binutils, and uv in the environment that runs it.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).resolve().parent
HOME = Path(sys.prefix) / "null-cuda"
# The oldest release that Skerry supports, and the newest, each with the Triton and torchao that go with it.
RELEASES = {
    "oldest": ["torch==2.11.0", "triton==3.6.0", "torchao==0.17.0"],
    "newest": ["torch==2.16.0", "triton~=3.9.0", "torchao==0.18.0"],
}
HEADERS = ["nvidia-cuda-runtime==13.0.96", "nvidia-cuda-crt==13.0.88"]
NVIDIA_LIBRARY = re.compile(r"lib(cu|nv|nccl)")
NVIDIA_FUNCTION = re.compile(r"__cuda|cuda[A-Z]|cu[A-Z]|cu(blas|dnn|sparse|fft|rand|solver|pti)|nccl|nv(rtc|shmem|Jit)")


def fetch(packages, target, python=sys.executable):
    """Installs packages without their dependencies, unless the same ones are there already."""
    stamp = target / ".installed"
    if stamp.exists() and stamp.read_text() == repr(packages):
        return
    print(f"Installing {', '.join(packages)} for the null CUDA.", file=sys.stderr, flush=True)
    shutil.rmtree(target, ignore_errors=True)
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--python", python]
    subprocess.run([*uv, "--target", target, *packages], check=True)
    stamp.write_text(repr(packages))


def _output(*command):
    return subprocess.check_output(command, text=True)


def _linked_libraries(binaries):
    names = re.findall(r"NEEDED.*\[(.*)\]", _output("readelf", "--dynamic", *binaries))
    opened_by_name = {"libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1"}
    return {name for name in names if NVIDIA_LIBRARY.match(name)} | opened_by_name


def _linked_functions(binaries):
    """The NVIDIA functions that the binaries call, by the symbol version that they ask for."""
    functions = defaultdict(set)
    for symbol in _output("nm", "--dynamic", "--undefined-only", "--format=just-symbols", *binaries).split():
        name, _, version = symbol.partition("@")
        if NVIDIA_FUNCTION.match(name) or NVIDIA_LIBRARY.match(version) or version.startswith("NVSHMEM"):
            functions[version].add(name)
    return functions


def _needed_version(site, package):
    """The version of an NVIDIA package that torch was built against, as that library's own call gives it."""
    (metadata,) = site.glob("torch-*.dist-info/METADATA")
    major, minor, patch = map(int, re.search(rf"{package}==(\d+)\.(\d+)\.(\d+)", metadata.read_text()).groups())
    return 10000 * major + 100 * minor + patch


def build(site, out):
    """Builds the one library that stands in for all those which the torch in `site` links to."""
    recipe = (HERE / "null.c").read_bytes() + Path(__file__).read_bytes()
    stamp = out / hashlib.sha256(recipe).hexdigest()
    if stamp.exists():
        return
    fetch(HEADERS, HOME / "headers")
    include = HOME / "headers/nvidia/cu13/include"
    binaries = list(site.glob("torch/lib/*.so"))
    by_version = _linked_functions(binaries)
    # torch and Triton look the driver's functions up by name, and NVML's too.
    by_version[""] |= set(re.findall(r"^nvml\w+$", _output("strings", site / "torch/lib/libc10_cuda.so"), re.M))
    by_version[""].add("nvmlInit")
    by_version[""] |= set(re.findall(r"\bcu[A-Z]\w+", (include / "cuda.h").read_text()))

    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    names = sorted(set().union(*by_version.values()))
    (out / "rest.c").write_text("".join(f"__attribute__((weak)) long {name}() {{ return 0; }}\n" for name in names))
    nodes = [f"{version} {{ global: {'; '.join(sorted(own))}; }};\n" for version, own in by_version.items() if version]
    (out / "versions").write_text("".join(nodes))
    options = ["-shared", "-fPIC", "-Wall", "-Werror", "-isystem", include]
    options += [f"-DCUDNN_VERSION={_needed_version(site, 'nvidia-cudnn-cu13')}"]
    options += [f"-DNCCL_VERSION={_needed_version(site, 'nvidia-nccl-cu13')}"]
    options += ["-Wl,--version-script=versions", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["gcc", *options, HERE / "null.c", "rest.c", "-o", "libnull.so", "-ldl"], cwd=out, check=True)
    for name in _linked_libraries(binaries):
        (out / name).symlink_to("libnull.so")
    stamp.touch()


def variables(home):
    """The environment variables that put a torch on the library built in `home`."""
    return {
        "NULL_CUDA": str(home / "lib/libnull.so"),
        "LD_LIBRARY_PATH": str(home / "lib"),
        "TRITON_LIBCUDA_PATH": str(home / "lib"),
        "PYTHONDONTWRITEBYTECODE": "",  # uv compiles none, and importing torch from source takes seconds.
        # What an autotuner chooses here is chance, and must never reach the caches of a real GPU.
        "TORCHINDUCTOR_CACHE_DIR": str(home / "cache/inductor"),
        "TRITON_CACHE_DIR": str(home / "cache/triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # A pool of workers would import torch again for each test.
        "USE_PYTORCH_KERNEL_CACHE": "0",
    }


def environment(release):
    """Sets a release up, if it is not yet, and returns the environment in which this Python runs it."""
    home = HOME / release
    fetch(RELEASES[release], home / "site")
    build(home / "site", home / "lib")
    path = [str(home / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | variables(home) | {"PYTHONPATH": os.pathsep.join(path)}
