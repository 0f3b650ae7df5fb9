"""Gated DeltaNet hybrids on packed rows, against their documents taken one at a time."""

import sys
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from skerry.models.delta_rule import delta_rule, short_convolution
from tests.chats import chat_model
from tests.models.test_lora import gradients_on
from tests.models.tiny import HYBRIDS, document_by_document
from tests.ranks import assembled, assert_close, configure, joined, on_ranks

ROWS = np.arange(4)
LENGTHS = st.lists(st.integers(1, 90), min_size=1, max_size=4)


def token_by_token(q, k, v, g, beta, positions):
    q, k = (F.normalize(own, dim=-1).repeat_interleave(2, dim=2) for own in (q, k))
    state = torch.zeros(len(q), 4, q.shape[3], v.shape[3], dtype=torch.float64)
    outputs = []
    for at in range(q.shape[1]):
        state = state * (g[:, at].exp() * (positions[:, at, None] > 0))[..., None, None]
        missed = v[:, at, :, None] - k[:, at, :, None] @ state
        state = state + k[:, at, :, :, None] * missed * beta[:, at, :, None, None]
        outputs.append((q[:, at, :, None] @ state)[:, :, 0] / q.shape[3] ** 0.5)
    return torch.stack(outputs, dim=1)


def positions_of(lengths):
    """Two rows, with the documents in opposite orders."""
    return torch.stack([torch.cat([torch.arange(length) for length in own]) for own in (lengths, lengths[::-1])])


@settings(max_examples=8, deadline=None)
@given(LENGTHS)
def test_the_delta_rule_in_chunks_is_its_recurrence(lengths):
    torch.manual_seed(0)
    positions = positions_of(lengths)
    q, k, v, g, beta = (torch.randn(*positions.shape, *shape) for shape in ((2, 9), (2, 9), (4, 3), (4,), (4,)))
    inputs = [own.requires_grad_() for own in (q, k, v, -0.2 * g.abs(), 2 * beta.sigmoid())]
    outputs = (delta_rule(*inputs, positions), token_by_token(*(own.double() for own in inputs), positions))
    found, exact = ([out.float(), *torch.autograd.grad(out, inputs, v.detach().to(out))] for out in outputs)
    torch.testing.assert_close(found, exact, rtol=1e-4, atol=2e-5)


@settings(max_examples=8, deadline=None)
@given(LENGTHS, st.integers(1, 3))
def test_the_convolution_begins_anew_in_each_document(lengths, dilation):
    x, weight, bias = torch.randn(1, sum(lengths), 5), torch.randn(5, 4), torch.randn(5)
    padded = (F.pad(own.mT, (3 * dilation, 0)) for own in x.split(lengths, dim=1))
    expected = torch.cat([F.conv1d(own, weight[:, None], bias, dilation=dilation, groups=5) for own in padded], dim=2)
    torch.testing.assert_close(short_convolution(x, weight, bias, positions_of(lengths)[:1], dilation), expected.mT)


def case_of(kind, folder, chats, chat_tokenizer):
    model, case = chat_model(kind, folder, chat_tokenizer)
    case |= {
        "data.train": chats,
        "data.seq_len": 160,
        "optim.balance_loss": 0 if "num_experts" in HYBRIDS[kind] else None,
    }
    with assembled(configure(case)) as run:
        batches = run.data.batches(ROWS)
        assert all((batch.positions == 0).sum() > 2 * len(batch.inputs) for batch in batches)
        # Its own rule in chunks loses up to 1e-3 of the decay's gradient to rounding.
        module = sys.modules[type(model).__module__]
        with mock.patch.object(module, "torch_chunk_gated_delta_rule", module.torch_recurrent_gated_delta_rule):
            loss, grads = document_by_document(model, batches)
    return case, loss, {name: grad for name, grad in grads.items() if grad is not None}


@pytest.mark.slow
@pytest.mark.parametrize("kind", HYBRIDS)
def test_packed_rows_have_the_loss_and_gradients_of_their_documents(kind, chats, chat_tokenizer, tmp_path):
    case, expected_loss, expected = case_of(kind, tmp_path, chats, chat_tokenizer)
    with assembled(configure(case)) as run:
        batches = run.data.batches(ROWS)
        assert {own.inputs.shape[1] for own in run.model.network.passes(batches.batches)} == {160}
        loss, grads = run.stepper.gradients(batches)
    assert loss.item() == pytest.approx(expected_loss, rel=1e-6)
    assert_close({name: grad for name, grad in grads.items() if grad.any()}, expected, 5e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "qwen4_moe_text"])
def test_in_bf16_the_trial_finds_the_documents_apart_too(kind, chats, chat_tokenizer, tmp_path):
    _, case = chat_model(kind, tmp_path, chat_tokenizer)
    with assembled(configure(case, {"data.train": chats, "compute.precision": "bf16"})) as run:
        assert {own.inputs.shape[1] for own in run.model.network.passes(run.data.batches(ROWS).batches)} == {64}


@pytest.mark.slow
def test_fsdp_checkpointing_and_compile_have_them_too(chats, chat_tokenizer, tmp_path):
    layouts = {
        "qwen3_5_text": {"compute.compile": True, "compute.activation_checkpoint": "block"},
        "qwen4_moe_text": {"compute.activation_checkpoint": "selective"},
    }
    references = [case_of(kind, tmp_path / kind, chats, chat_tokenizer) for kind in layouts]
    cases = [case | layout for (case, _, _), layout in zip(references, layouts.values(), strict=True)]
    for (_, loss, expected), *ranks in zip(references, *on_ranks(2, gradients_on, cases), strict=True):
        assert sum(own for own, _ in ranks) == pytest.approx(loss, rel=1e-6)
        grads = joined([parts for _, parts in ranks])
        assert_close({name: grad for name, grad in grads.items() if grad.any()}, expected, 5e-5)
