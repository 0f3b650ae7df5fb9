import importlib.metadata
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.command import TINY, flags


@pytest.mark.slow
def test_a_plain_run_imports_nothing_of_diloco(tmp_path):
    script = "import sys, skerry.cli; skerry.cli.main(sys.argv[1:]); print(*sys.modules)"
    words = ["train", *flags(TINY | {"run.steps": 1, "run.dir": tmp_path})]
    modules = subprocess.check_output([sys.executable, "-c", script, *words], text=True).split()
    assert "skerry.run.loop" in modules
    assert "skerry.diloco" not in modules


def test_every_import_is_declared():
    root = Path(__file__).parents[1]
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    declared = {re.match(r"[\w-]+", line)[0].lower().replace("_", "-") for line in project["dependencies"] + extras}
    imported = set()
    for path in root.glob("src/**/*.py"):
        imported.update(
            re.findall(r"^\s*(?:import (\w+)[\w.]*(?: as \w+)?$|from (\w+)[\w.]* import )", path.read_text(), re.M)
        )
    # Triton comes with torch's builds for GPUs.
    outside = {"".join(names) for names in imported} - sys.stdlib_module_names - {"skerry", "triton"}
    providers = importlib.metadata.packages_distributions()
    assert {
        name
        for name in outside
        if not declared & {own.lower().replace("_", "-") for own in providers.get(name, [name])}
    } == set()
