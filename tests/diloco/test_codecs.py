import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from skerry.config.diloco import DilocoConfig
from skerry.diloco.merge.codecs import make_codec
from skerry.diloco.merge.lanes import lanes_of
from skerry.diloco.merge.outer import LaneState, Result, Summand, encode_update
from skerry.diloco.plan.messages import OuterStep
from skerry.models.registry import model_spec
from tests.ranks import configure

# Bits a value, and the largest error relative to the values' norm.
CODECS = {"none": (32, 0), "bf16": (16, 0.003), "int8": (8.25, 0.008), "int4": (4.25, 0.14), "topk": (0.43, 0.87)}


def codec_of(name, k=224):
    return make_codec(DilocoConfig(codec=name, topk=k) if name == "topk" else DilocoConfig(codec=name))


def normal(count, seed=0):
    return np.random.default_rng(seed).standard_normal(count, np.float32)


@pytest.mark.parametrize("name", CODECS)
def test_size_and_error(name):
    values, (bits, error) = normal(1 << 16), CODECS[name]
    payload, decoded = codec_of(name).encode(values)
    assert 8 * len(payload) <= bits * len(values)
    assert np.linalg.norm(decoded - values) <= error * np.linalg.norm(values)


@given(
    st.sampled_from(list(CODECS)),
    st.integers(1, 150),
    st.sampled_from([0, 1e-38, 1e-9, 1, 1e5]),
    st.integers(1, 2048),
    st.data(),
)
def test_any_range_decodes_to_what_the_sender_expects(name, blocks, scale, k, data):
    codec, values = codec_of(name, k), normal(64 * blocks, blocks) ** 3 * np.float32(scale)
    payload, decoded = codec.encode(values)
    start, stop = sorted(64 * data.draw(st.integers(0, blocks)) for _ in range(2))
    assert len(payload) <= codec.size(len(values))
    assert np.array_equal(codec.reader(payload, len(values))(start, stop), decoded[start:stop])
    assert np.linalg.norm(decoded.astype(float) - values) <= np.linalg.norm(values.astype(float))


@given(st.sampled_from(list(CODECS)), st.binary(max_size=300))
def test_nonsense_is_refused_or_is_finite(name, raw):
    codec = codec_of(name)
    for payload in (raw, raw.ljust(codec.size(64), b"\xff")[: codec.size(64)]):
        try:
            read = codec.reader(np.frombuffer(payload, np.uint8), 64)
        except ValueError:
            continue
        assert np.isfinite(read(0, 64)).all()
    with pytest.raises(ValueError):  # noqa: PT011
        Result.from_bytes(codec, np.frombuffer(raw, np.uint8), 64)


@pytest.mark.parametrize("name", ["bf16", "int8", "int4"])
def test_error_feedback_loses_nothing(name):
    codec, error, sent = codec_of(name), np.zeros(640, np.float32), 0
    updates = [normal(640, seed) for seed in range(20)]
    for update in updates:
        payload, error, _ = encode_update(codec, update, np.zeros_like(update), error)
        sent += codec.reader(payload, 640)(0, 640)
    np.testing.assert_allclose(sent + error, sum(updates), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("sgd", lambda p: torch.optim.SGD(p, 0.7, 0.9, weight_decay=0.1)),
        ("nesterov", lambda p: torch.optim.SGD(p, 0.7, 0.9, weight_decay=0.1, nesterov=True)),
        ("adam", lambda p: torch.optim.Adam(p, 0.7, (0.9, 0.95), weight_decay=0.1)),
        ("adamw", lambda p: torch.optim.AdamW(p, 0.7, (0.9, 0.95), weight_decay=0.1)),
    ],
)
def test_the_outer_step_is_torchs(kind, make):
    codec, state = codec_of("none"), LaneState(np.zeros((LaneState.rows(kind), 128), np.float32))
    state.values[0] = normal(128, 9)
    optimizer = make([weights := torch.tensor(state.values[0])])
    for turn in range(4):
        a, b = normal(128, turn), normal(128, 10 + turn)
        terms = [
            Summand.of(codec, 0, 128, weight, codec.encode(update)[0]) for weight, update in ((0.25, a), (0.75, b))
        ]
        result = Result(OuterStep(kind=kind, lr=0.7, momentum=0.9, beta2=0.95, weight_decay=0.1), terms)
        state.apply(Result.from_bytes(codec, np.frombuffer(result.to_bytes(), np.uint8), 128))
        weights.grad = torch.tensor(0.25 * a + 0.75 * b)
        optimizer.step()
    np.testing.assert_allclose(state.values[0], weights.numpy(), atol=1e-5)


@pytest.mark.slow
def test_the_digest_is_the_same_without_vector_instructions():
    script = """
import numpy as np
from skerry.diloco.merge.codecs.dense import Int4
from skerry.diloco.merge.outer import *
state, codec = LaneState(np.zeros((3, 6400), np.float32)), Int4()
for turn in range(3):
    raw = codec.encode(np.random.default_rng(turn).integers(-999, 999, 6400).astype(np.float32))[0]
    recipe = OuterStep(kind="adam", lr=0.7, momentum=0.9, beta2=0.95, weight_decay=0.1)
    state.apply(Result(recipe, [Summand.of(codec, 0, 6400, 0.3, raw)] * 3))
print(state.digest)
"""
    plain = {"NPY_DISABLE_CPU_FEATURES": " ".join(np._core._multiarray_umath.__cpu_dispatch__)}
    assert (
        len({subprocess.check_output([sys.executable, "-c", script], env=os.environ | env) for env in ({}, plain)}) == 1
    )


@pytest.mark.parametrize("name", ["debug", "llama3-10b"])
def test_lanes_cover_the_model_once_and_stay_in_one_layer(name):
    from tests.models.tiny import NO_MODEL_KEYS

    spec = model_spec(configure(NO_MODEL_KEYS, {"model.name": name}), None)
    lanes = lanes_of(spec)
    pieces = [piece for lane in lanes for piece in lane.pieces]
    assert sum(box.numel for _, box in set(pieces)) == sum(box.numel for _, box in pieces) == spec.parameters
    assert all(len({spec.layer_of(name) for name, _ in lane.pieces}) == 1 for lane in lanes)
    assert max(lane.length for lane in lanes) < 1.01 * 2**24


def test_a_tensor_that_is_not_trained_is_in_no_lane():
    spec = model_spec(configure(), None)
    spec.trains = lambda name: "mlp" in name
    assert {name for lane in lanes_of(spec) for name, _ in lane.pieces} == {n for n in spec.shapes() if "mlp" in n}
