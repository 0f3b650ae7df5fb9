"""Gathers the wheels that `gpu.py` needs on a machine with no network. Run it where there is one."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / ".whl"
LIMIT_MIB = 50
# pip matches a platform tag exactly, so each that the wheels use is named.
PLATFORMS = ["manylinux1", "manylinux2014", "manylinux_2_17", "manylinux_2_24", "manylinux_2_28"]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def gather(python):
    shutil.rmtree(WHEELS, ignore_errors=True)  # Two versions of one package would stop the install.
    command = [*PIP, "download", "--no-deps", "--only-binary=:all:", "--python-version", python, "--dest", WHEELS]
    command += [f"--platform={platform}_x86_64" for platform in PLATFORMS]
    if subprocess.run([*command, "--requirement", Path(__file__).with_suffix(".txt")]).returncode:
        sys.exit("error: pip could not fetch the wheels. Its reason is above.")
    sizes = [wheel.stat().st_size / 2**20 for wheel in WHEELS.iterdir()]
    print(f"{len(sizes)} wheels for Python {python} are in {WHEELS}: {sum(sizes):.1f} MiB.")
    if sum(sizes) > LIMIT_MIB:
        sys.exit(f"error: that is over {LIMIT_MIB} MiB. Take something out of wheels.txt.")


def use_checkout(site):
    """Makes this checkout importable, here and in child processes, with any gathered wheels unpacked into `site`."""
    paths = [str(ROOT / "src")]
    if wheels := sorted(WHEELS.glob("*.whl")):
        command = [*PIP, "install", "--no-index", "--no-deps", "--no-compile", "--target", site, *wheels]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{done.stderr}error: the wheels in {WHEELS} do not install. Gather them again for this Python.")
        paths.append(str(site))
    sys.path[1:1] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join([*paths, *filter(None, [os.environ.get("PYTHONPATH")])])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the version on the machine with the GPU [3.12]")
    gather(parser.parse_args().python)
