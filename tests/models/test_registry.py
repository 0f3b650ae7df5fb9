import json
import subprocess
import sys
from dataclasses import dataclass

import pytest

from skerry import Config, InputError
from skerry.models import registry
from skerry.models.family import Family
from skerry.models.native.spec import DecoderSpec
from skerry.models.registry import is_preset, model_spec, spec_from

SIZES = {"dim": 32, "layers": 2, "heads": 4, "kv_heads": 2, "ffn_dim": 64, "vocab_size": 300}


@dataclass
class PuffinSpec(DecoderSpec):
    def describe(self):
        return super().describe() | {"kind": "puffin"}


PUFFIN = Family(
    kind="puffin",
    from_hub=lambda settings, source, model, tokens: (
        PuffinSpec(**SIZES) if settings["model_type"] == "puffin" else None
    ),
    from_description=lambda description, trust: PuffinSpec(**description),
    presets={"puffin-1b": lambda model, tokens: PuffinSpec(**SIZES)},
    preset_name=lambda name: name if name == "puffin-1b" else None,
)


def spec_of(name):
    return model_spec(Config(model={"name": str(name)}), None)


def test_a_family_is_one_entry_in_the_list(monkeypatch, tmp_path):
    *native, last = registry.FAMILIES
    monkeypatch.setattr(registry, "FAMILIES", [*native, PUFFIN, last])
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "puffin"}))
    expected = PuffinSpec(**SIZES)
    assert spec_of("puffin-1b") == expected
    assert spec_of(tmp_path) == expected
    assert spec_from(expected.describe()) == expected
    assert is_preset("puffin-1b")
    assert not is_preset(str(tmp_path))
    with pytest.raises(InputError, match="Did you mean puffin-1b"):
        spec_of("pufin-1b")


def test_presets_and_llama_checkpoints_need_no_torch(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DecoderSpec(**SIZES).files.hf_config()))
    program = """
import sys
from skerry.config import Config
from skerry.models.registry import model_spec, spec_from
for name in ("debug", sys.argv[1]):
    spec = model_spec(Config(model={"name": name}), None)
    assert spec_from(spec.describe()) == spec
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program, str(tmp_path)], check=True)
