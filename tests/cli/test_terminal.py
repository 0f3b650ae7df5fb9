import os
import pty
import subprocess
from contextlib import suppress

import pytest

from tests.command import SKERRY, events

pytestmark = pytest.mark.slow


def test_the_demo_on_a_terminal_shows_a_bar_agrees_on_digests_and_samples(tmp_path):
    screen, terminal = pty.openpty()
    command = [*SKERRY, "demo", "--run.steps", "20", "--diloco.inner_steps", "4", "--log.every", "4"]
    env, shown = os.environ | {"TERM": "xterm", "COLUMNS": "120"}, b""
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=terminal, stderr=terminal) as demo:
        os.close(terminal)
        with suppress(OSError), open(screen, "rb", buffering=0) as file:
            while chunk := file.read(4096):
                shown += chunk
    assert demo.returncode == 0, shown.decode()
    for words in ("━━━", "20/20", "tokens/s", "left", "loss by step", "A sample from the model"):
        assert words in shown.decode()
    first, second = (tmp_path / f"runs/demo/island-{number}" for number in range(2))
    assert [len(events(island, "ready")[0]["hosts"]) for island in (first, second)] == [1, 2]
    assert [e["digest"] for e in events(first, "round")] == [e["digest"] for e in events(second, "round")]
    assert len(events(first, "round")) == 5
