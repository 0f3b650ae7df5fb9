import subprocess
import sys

import pytest

from tests.command import TINY, flags


@pytest.mark.slow
def test_a_plain_run_imports_nothing_of_diloco(tmp_path):
    script = "import sys, skerry.cli; skerry.cli.main(sys.argv[1:]); print(*sys.modules)"
    words = ["train", *flags(TINY | {"run.steps": 1, "run.dir": tmp_path})]
    modules = subprocess.check_output([sys.executable, "-c", script, *words], text=True).split()
    assert "skerry.training.loop" in modules
    assert "skerry.diloco" not in modules
