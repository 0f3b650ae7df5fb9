"""Sets Skerry up in .venv, with nothing but Python, and runs it.

python3 start.py demo                or any other skerry command
python3 start.py test                the tests; `test --quick` leaves out the slow ones
python3 start.py test --null-cuda    the GPU path, on a CUDA that does nothing
"""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
BIN = ROOT / ".venv" / "bin"
TORCH = "torch==2.13.0"
TEST_EXTRAS = "[dev,mlflow,profile,tensorboard,wandb]"


def run(*command: object, quiet: bool = False) -> bool:
    return subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=quiet).returncode == 0


def pip(*arguments: str, quiet: bool = False) -> bool:
    return run(
        BIN / "python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *arguments, quiet=quiet
    )


def install_torch() -> None:
    """pip's default build for Linux brings gigabytes of CUDA, so a build that suits the machine is tried first."""
    has_gpu = (shutil.which("nvidia-smi") and run("nvidia-smi", quiet=True)) or os.path.exists("/dev/kfd")
    local_cpu_build = not has_gpu and pip("--no-index", "--no-deps", TORCH + "+cpu", quiet=True)
    if not local_cpu_build and pip("uv"):
        run(BIN / "uv", "pip", "install", "--quiet", "--python", BIN / "python", "--torch-backend", "auto", TORCH)


def set_up(extras: str) -> None:
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp = BIN.parent / "installed"
    if stamp.exists() and stamp.read_text() in (wanted + extras, wanted + TEST_EXTRAS):
        return
    print("Setting up .venv. This takes a few minutes, once.", flush=True)
    if not (BIN / "pip").exists():
        venv.create(BIN.parent, with_pip=True, symlinks=True)
    if not list(BIN.parent.glob("lib/*/site-packages/torch")):
        install_torch()
    if not pip(TORCH, "--editable", "." + extras):
        sys.exit("error: pip could not install Skerry. Its reason is above.")
    stamp.write_text(wanted + extras)


def main(words: list[str]) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("error: Skerry needs Python 3.11 or later.")
    if words[:1] != ["test"]:
        set_up("")
        os.execv(BIN / "skerry", ["skerry", *words])
    set_up(TEST_EXTRAS)
    python = str(BIN / "python")
    # Many slow tests wait for a timeout, so a third worker keeps two cores busy.
    workers = "2" if {"--quick", "--null-cuda"} & set(words) else "3"
    pytest = [python, "-m", "pytest", "-n", workers, "--dist", "worksteal"]
    pytest += [word for word in words[1:] if word not in ("--quick", "--null-cuda")]
    if "--quick" in words:
        pytest += ["-m", "not slow"]
    if "--null-cuda" in words:
        pytest += ["--override-ini", "testpaths=tests/null_cuda"]
        passed = [run(python, "-m", "tests.null_cuda", "--torch", torch, *pytest) for torch in ("oldest", "newest")]
        sys.exit(not all(passed))
    os.chdir(ROOT)
    os.execv(python, pytest)


if __name__ == "__main__":
    main(sys.argv[1:])
