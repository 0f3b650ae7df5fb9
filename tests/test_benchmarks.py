import json
import subprocess
import sys
from pathlib import Path

import pytest


def test_a_gpu_row_that_fails_or_runs_out_of_time_costs_only_itself(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    from gpu_parts import Bench

    bench = Bench(tmp_path, tmp_path, minutes=1, text={})

    def speed(code):
        return {"tokens_per_s": float(bench.run(sys.executable, "-c", code))}

    for name, code in {
        "first": "print(300)",
        "crashes": "1 / 0",
        "garbles": "print('x')",
        "peer": "print(200)",
    }.items():
        bench.row(f"part: {name}", speed, code)
    bench = Bench(tmp_path / "short", tmp_path, minutes=0.005, text={})
    for name in ("hangs", "late"):
        bench.row(name, speed, "import time; time.sleep(60)")

    results = json.loads((tmp_path / "results.json").read_text())
    assert [name for name, result in results.items() if "error" in result] == ["part: crashes", "part: garbles"]
    assert "ZeroDivisionError" in results["part: crashes"]["error"]
    assert results["part: peer"]["tokens_per_s"] == 200
    assert "Traceback" in (tmp_path / "log.txt").read_text()
    assert [result["error"].partition(":")[0] for result in bench.results.values()] == ["stopped", "not run"]


@pytest.mark.slow
def test_unusual_model_types_match_their_own_library_or_are_refused():
    """Blocks that differ, wrappers with and without a causal class, Mamba, odd positions and an odd head."""
    matching = ["gemma4_text", "mistral3", "qwen3_5", "nemotron_h", "roberta", "dory"]
    script = Path(__file__).parents[1] / "benchmarks/families.py"
    done = subprocess.run([sys.executable, script, *matching, "xlnet"], capture_output=True, text=True, check=True)
    assert f"{len(matching)} matches\n1 refused: xlnet" in done.stdout
