"""docs/tutorial.md, followed as a reader would follow it.

The page's `sh` blocks are run, and its `toml` block is saved as the run file. A `text` block is what the commands
before it print, with `...` for what is left out.
"""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from skerry.parallel.device import CPU_PRECISION
from tests.command import events

PAGE = Path(__file__).parents[1] / "docs/tutorial.md"
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
NUMBER = re.compile(r"\d[\d,]*(\.\d+)?(e[-+]\d+)?")
UNTRAINED_LOSS = math.log(256)


def run_in_bash(commands, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-e", "-c", commands],
        cwd=folder,
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, f"{commands}\n{done.stdout}"
    return done.stdout


def masked_lines(text):
    return NUMBER.sub("#", text).splitlines()


def assert_shown_in_order(shown, printed):
    unread = iter(masked_lines(printed))
    for line in masked_lines(shown):
        if line == "...":
            continue
        if line.endswith(" ..."):
            start = line.removesuffix(" ...")
            found = any(candidate.startswith(start) for candidate in unread)
        else:
            found = line in unread
        assert found, f"the page shows {line!r}, but the commands printed:\n{printed}"


@pytest.mark.slow
def test_the_tutorial_does_what_it_shows(tmp_path, monkeypatch):
    monkeypatch.delenv(CPU_PRECISION)  # The reader's `auto` goes by the CPU.
    printed = ""
    sample = ""
    for language, body in BLOCK.findall(PAGE.read_text()):
        if language == "toml":
            (tmp_path / "run.toml").write_text(body)
        elif language == "sh":
            cut = " --run.steps 10" if body.startswith("skerry local") else ""
            printed = run_in_bash(body.rstrip() + cut, tmp_path)
        elif language == "text":
            assert_shown_in_order(body, printed)
        else:
            # The sample, which differs from machine to machine.
            assert language == "python"
            sample = printed

    start, halfway, final = events(tmp_path / "runs/first", "eval")
    assert (start["step"], halfway["step"], final["step"]) == (0, 100, 200)
    assert final["val_loss"] < halfway["val_loss"] < UNTRAINED_LOSS / 2
    assert re.search(r"^def \s*\S", sample, re.MULTILINE)
    assert (tmp_path / "runs/first/report.html").exists()
    assert (tmp_path / "exported/model.safetensors").exists()
    assert len(events(tmp_path / "runs/two-islands/island-1", "round")[-1]["members"]) == 2
