"""Experts against the formula, with every token through every expert."""

import torch

from skerry.parallel import experts


def check_experts(dtype, tokens, dim, width, keeps_hidden):
    """Five experts here, of which one is never chosen, and three that are another rank's."""
    scores = torch.rand(tokens, 8)
    scores[:, 3] = -1
    weights, chosen = scores.topk(3)
    chosen -= 1
    drawn = [
        torch.randn(tokens, dim),
        torch.randn(5, 2 * width, dim) / dim**0.5,
        torch.randn(5, dim, width) / width**0.5,
    ]
    grad = torch.randn(tokens, dim).to(dtype)

    x, gate_up, down = tensors = [tensor.to(dtype).requires_grad_() for tensor in drawn]
    out = experts.through_experts(x, chosen, weights.requires_grad_(), gate_up, down, keeps_hidden)
    found = [out, *torch.autograd.grad(out, [*tensors, weights], grad)]

    x, gate_up, down, weights = tensors = [tensor.detach().double().requires_grad_() for tensor in (*tensors, weights)]
    gate, up = torch.einsum("td,ewd->tew", x, gate_up).chunk(2, dim=2)
    shares = ((chosen[:, :, None] == torch.arange(5)) * weights[:, :, None]).sum(1)
    out = torch.einsum("tew,edw,te->td", torch.nn.functional.silu(gate) * up, down, shares)
    for own, exact in zip(found, [out, *torch.autograd.grad(out, tensors, grad.double())], strict=True):
        assert (own - exact).norm() / exact.norm() < 8 * torch.finfo(dtype).eps
