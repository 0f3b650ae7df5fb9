"""Whether this machine has what `torch.compile` and Triton build their kernels with."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig

import torch


def _finds_pythons_headers(compiler: str) -> bool:
    """The compiler is asked, since they may come by CPATH, or lack a file that they include."""
    # Debian's own scheme points into /usr/local, where they never are.
    include = sysconfig.get_path("include", scheme="posix_prefix")
    command = [compiler, "-E", "-x", "c", f"-I{include}", "-"]
    return subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True).returncode == 0


@functools.cache
def missing_tool(device: torch.device) -> str | None:
    """What to install before anything can be compiled for this device."""
    if device.type == "cpu":
        variable = "CXX"
        usual = "clang++" if sys.platform == "darwin" else "g++"
    elif importlib.util.find_spec("triton"):
        variable = "CC"
        usual = "gcc" if shutil.which("gcc") or not shutil.which("clang") else "clang"
    else:
        return "Triton"
    compiler = os.environ.get(variable, usual)
    if not shutil.which(compiler):
        return f"{compiler}, which {variable} names" if variable in os.environ else f"a compiler ({usual})"
    if not _finds_pythons_headers(compiler):
        return f"Python's headers (python3.{sys.version_info.minor}-dev on Debian and Ubuntu)"
    return None
