import os
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from skerry.diloco.log.header import Contribution
from skerry.diloco.log.records import OuterStep
from skerry.diloco.merge.codecs import make_codecs
from skerry.diloco.merge.codecs.interface import STRETCH
from skerry.diloco.merge.landing import Landing
from skerry.diloco.merge.lanes import lanes_of
from skerry.diloco.merge.outer import LaneState
from skerry.diloco.merge.updates import Result, Summand, encode_update
from skerry.models.registry import model_spec
from tests.ranks import configure

# Bits a value, and the largest error relative to the values' norm.
CODECS = {"none": (32, 0), "bf16": (16, 0.003), "int8": (8.25, 0.008), "int4": (4.25, 0.14), "topk": (0.43, 0.87)}
CODECS |= {"entropy": (1.38, 0.58)}
ALL = make_codecs(224, None)


def normal(count, seed=0):
    return np.random.default_rng(seed).standard_normal(count, np.float32)


def through(codec, values):
    """The payload, and what it decodes to."""
    payload = encode_update(codec, values, np.zeros_like(values), None).payload
    codec.check(payload, len(values))
    return payload, codec.reader(payload, len(values))(0, len(values))


@pytest.mark.parametrize("name", CODECS)
def test_size_and_error(name):
    values, (bits, error) = normal(2 * STRETCH + 4160), CODECS[name]
    payload, decoded = through(ALL[name], values)
    assert 8 * len(payload) <= bits * len(values)
    assert np.linalg.norm(decoded - values) <= error * np.linalg.norm(values)
    across = slice(STRETCH - 64, 2 * STRETCH + 64)
    assert np.array_equal(ALL[name].reader(payload, len(values))(across.start, across.stop), decoded[across])


@pytest.mark.parametrize("coarseness", [0.5, 1, 2, 3, 4])
def test_coarseness_sets_the_error_and_the_size_is_foreseen(coarseness):
    codec, values = make_codecs(224, coarseness)["entropy"], normal(STRETCH)
    payload, decoded = through(codec, values)
    assert (decoded - values).std() == pytest.approx(min(coarseness / 12**0.5, 0.9), rel=0.1)
    assert len(payload) == pytest.approx(codec.usual_size(STRETCH), rel=0.02)
    signs = np.sign(values)
    assert np.abs(through(codec, signs)[1] - signs).max() < 0.7


@given(
    st.sampled_from(list(CODECS)),
    st.integers(1, 150),
    st.sampled_from([0, 1e-38, 1e-9, 1, 1e4]),
    st.integers(1, 2048),
    st.data(),
)
def test_any_range_decodes_alike_and_is_nearer_than_nothing(name, blocks, scale, k, data):
    codec, values = make_codecs(k, None)[name], normal(64 * blocks, blocks) ** 3 * np.float32(scale)
    payload, decoded = through(codec, values)
    start, stop = sorted(64 * data.draw(st.integers(0, blocks)) for _ in range(2))
    assert len(payload) <= codec.size(len(values))
    assert np.array_equal(codec.reader(payload, len(values))(start, stop), decoded[start:stop])
    assert np.linalg.norm(decoded.astype(float) - values) <= np.linalg.norm(values.astype(float))


@given(st.sampled_from(list(CODECS)), st.binary(max_size=300), st.integers(0, 10**6))
def test_nonsense_is_refused_or_is_finite(name, raw, place):
    codec = ALL[name]
    altered = bytearray(through(codec, normal(1024))[0])
    altered[place % len(altered)] ^= 1 + place % 255
    for payload in (raw, raw.ljust(codec.size(1024), b"\xff")[: codec.size(1024)], altered, altered[:-1]):
        try:
            codec.check(np.frombuffer(payload, np.uint8), 1024)
        except ValueError:
            continue
        values = codec.reader(np.frombuffer(payload, np.uint8), 1024)(0, 1024)
        assert np.isfinite(values).sum() == 1024


@pytest.mark.parametrize("says_size", [True, False])
def test_codes_that_would_swell_are_refused_before_they_do(says_size):
    bomb = zstandard.ZstdCompressor(write_content_size=says_size).compress(bytes(1 << 24))
    payload = np.frombuffer(struct.pack("<IB", len(bomb), 160) + bomb, np.uint8)
    with pytest.raises(ValueError, match="bytes of codes for 1 blocks"):
        ALL["entropy"].check(payload, 128)


@pytest.mark.parametrize("has_buffer", [False, True])
@pytest.mark.parametrize("name", ["bf16", "int8", "int4", "entropy"])
def test_the_residual_loses_nothing(name, has_buffer):
    count = STRETCH + 640
    codec, state, local = ALL[name], LaneState(np.zeros((2, count), np.float32)), np.zeros(count, np.float32)
    error = np.zeros(count, np.float32) if has_buffer else None
    plain = OuterStep(kind="sgd", lr=1, momentum=0, beta2=0, weight_decay=0)
    for seed in range(8):
        local += normal(count, seed)
        update = encode_update(codec, state.weights, local.copy(), error)
        landing = Landing(update, Contribution("", 0, [], 1, 1, 1), error, resets=False)
        state.apply(Result(plain, [Summand(codec, 1.0, update.payload)]), landing)
        local += update.sent
    walked = sum(normal(count, seed) for seed in range(8))
    np.testing.assert_allclose(local - error if has_buffer else local, walked, atol=2e-5)
    assert (state.weights - walked).std() <= 1.25 * CODECS[name][1]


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
    codec, state = ALL["none"], LaneState(np.zeros((LaneState.rows(kind), 128), np.float32))
    state.values[0] = normal(128, 9)
    optimizer = make([weights := torch.tensor(state.values[0])])
    for turn in range(4):
        a, b = normal(128, turn), normal(128, 10 + turn)
        terms = [Summand(codec, weight, codec.encode(update)) for weight, update in ((0.25, a), (0.75, b))]
        result = Result(OuterStep(kind=kind, lr=0.7, momentum=0.9, beta2=0.95, weight_decay=0.1), terms)
        state.apply(result)
        weights.grad = torch.tensor(0.25 * a + 0.75 * b)
        optimizer.step()
    np.testing.assert_allclose(state.values[0], weights.numpy(), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["int4", "entropy"])
def test_the_digest_is_the_same_without_vector_instructions(name):
    script = """
import sys, numpy as np
from skerry.diloco.merge.codecs import make_codecs
from skerry.diloco.merge.outer import *
from skerry.diloco.merge.updates import Summand
state, codec = LaneState(np.zeros((3, 6400), np.float32)), make_codecs(1, None)[sys.argv[1]]
raw = np.frombuffer(sys.stdin.buffer.read(), np.uint8)
for turn in range(3):
    recipe = OuterStep(kind="adam", lr=0.7, momentum=0.9, beta2=0.95, weight_decay=0.1)
    state.apply(Result(recipe, [Summand(codec, 0.3, raw)] * 3))
print(state.digest)
"""
    plain = {"NPY_DISABLE_CPU_FEATURES": " ".join(np._core._multiarray_umath.__cpu_dispatch__)}
    command, payload = [sys.executable, "-c", script, name], ALL[name].encode(normal(6400) ** 5).tobytes()
    assert len({subprocess.check_output(command, input=payload, env=os.environ | env) for env in ({}, plain)}) == 1


@pytest.mark.parametrize("name", ["debug", "llama3-10b"])
def test_lanes_cover_the_model_once_and_stay_in_one_layer(name):
    from tests.models.tiny import NO_MODEL_KEYS

    spec = model_spec(configure(NO_MODEL_KEYS, {"model.name": name}), None)
    lanes = lanes_of(spec)
    pieces = [piece for lane in lanes for piece in lane.pieces]
    assert sum(box.numel for _, box in set(pieces)) == sum(box.numel for _, box in pieces) == spec.counts.parameters
    assert all(len({spec.layer_of(name) for name, _ in lane.pieces}) == 1 for lane in lanes)
    assert max(lane.length for lane in lanes) < 1.01 * 2**24


def test_a_tensor_that_is_not_trained_is_in_no_lane():
    spec = model_spec(configure(), None)
    spec.trains = lambda name: "mlp" in name
    assert {name for lane in lanes_of(spec) for name, _ in lane.pieces} == {n for n in spec.shapes() if "mlp" in n}
