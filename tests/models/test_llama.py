import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from skerry import Config, InputError
from skerry.models.native.presets import PRESETS, ffn_width, preset_name
from skerry.models.registry import model_spec
from tests.ranks import assembled, assert_close, configure

MILLIONS = {"llama2-debug": 18.1, "llama2-70m": 53.2, "llama2-150m": 219.7, "llama2-271m": 271.1, "llama2-1b": 1056}
MILLIONS |= {"llama2-7b": 6738, "llama2-10b": 10478, "llama2-13b": 13016, "llama2-26b": 25704, "llama2-70b": 68977}
MILLIONS |= {"llama3-debug": 72.5, "llama3-150m": 432.6, "llama3-1b": 1545, "llama3-8b": 8030, "llama3-10b": 10211}
MILLIONS |= {"llama3-70b": 70554, "llama3-405b": 405853, "debug": 9.0, "small": 124.7, "medium": 245.9, "large": 494.7}
MILLIONS |= {"xl": 1213, "xxl": 5933, "xxxl": 11338, "agpt-2b": 1987, "agpt-20b": 20743}


def test_presets_have_their_published_sizes():
    assert MILLIONS.keys() == {name for name in PRESETS if not name.startswith("qwen")}
    for name, millions in MILLIONS.items():
        found = model_spec(Config(model={"name": name}), None).counts.parameters / 1e6
        assert round(found, 1 if isinstance(millions, float) else None) == millions, name
    aliases = ("AGPT_2B", "extra-large", "s", "150M", "70M", "debugmodel")
    assert list(map(preset_name, aliases)) == ["agpt-2b", "xl", "small", "llama3-150m", "llama2-70m", "llama3-debug"]
    assert (ffn_width(4096, 1.3, 1024), ffn_width(256, None, 360)) == (14336, 720)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parallel.tp": 3, "model.kv_heads": 4}, "does not divide model.kv_heads = 4. Use 1, 2 or 4"),
        ({"model.kv_heads": 3}, "Use 1, 2 or 4"),
        ({"model.heads": 6}, "even width"),
        ({"model.name": "lama2-70m"}, "Did you mean llama2-70m"),
        ({"model.vocab_size": 100}, "vocabulary is 100, but the tokenizer has 257"),
    ],
)
def test_a_shape_that_cannot_work_is_refused_with_those_that_would(settings, message):
    with pytest.raises(InputError, match=message):
        model_spec(configure(settings), 257)


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize(
    "change", [{"compute.attention": "sdpa"}, {"compute.attention": "math"}, {"compute.matmul": "onednn"}]
)
def test_every_kernel_gives_the_same_gradients(corpus, change, window):
    from skerry.parallel.world import open_world

    results = []
    for settings in (change, {"compute.matmul": "blas"}):
        config = configure({"data.train": corpus, "model.window": window}, settings)
        with open_world(config) as world, assembled(config, world) as run:
            results.append(run.stepper.gradients(run.data.batches(np.arange(4)))[1])
    assert_close(*results, 1e-5)


def test_changing_one_document_leaves_the_next_alone(corpus):
    with assembled(configure({"data.train": corpus})) as run, torch.no_grad():
        (batch,) = run.data.batches(np.arange(4))
        end = int(batch.bounds[1])
        before = run.model.network.features(batch)[0]
        batch.inputs.view(-1)[:end] = 7
        after = run.model.network.features(batch)[0]
    assert len(batch.bounds) > 5
    assert torch.equal(before[end:], after[end:])
    assert not torch.allclose(before[:end], after[:end])


def test_initial_weights_follow_the_seed_and_the_depth():
    def weights(**settings):
        with assembled(configure({"model.dim": 128}, settings)) as run:
            return {name: part.tensor for name, part in run.model.parts.items()}

    first, deeper, reseeded = weights(), weights(**{"model.layers": 3}), weights(**{"run.seed": 1})
    assert all(torch.equal(tensor, deeper[name]) for name, tensor in first.items())
    assert not torch.equal(first["lm_head.weight"], reseeded["lm_head.weight"])
    assert not torch.equal(first["lm_head.weight"], first["model.embed_tokens.weight"])
    assert first["lm_head.weight"].std() == pytest.approx(0.02, rel=0.03)
    assert first["model.layers.1.self_attn.o_proj.weight"].std() == pytest.approx(0.01, rel=0.03)


@pytest.mark.parametrize("tied", [False, True])
def test_flops_match_torchs_counter(tied):
    config = configure({"compute.attention": "math", "compute.loss": "plain", "model.tie_embeddings": tied})
    formulas = {
        torch.ops.skerry.project: lambda x, weights, out_shape: 2 * x.numel() * out_shape[1],
        torch.ops.skerry.project_backward: lambda grad, x, weights, first, stop, out_shape: (
            2 * x.numel() * (grad[1] + stop - first)
        ),
    }
    with assembled(config) as run, FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        run.stepper.gradients(run.data.batches(np.arange(4)))
    # Written out, attention computes the masked half too.
    assert counter.get_total_flops() == run.spec.counts.flops(4 * 16, 4 * 16 * 16)
