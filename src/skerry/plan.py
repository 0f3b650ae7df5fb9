"""A run's memory, FLOPs and traffic, worked out from its shapes alone."""

import math
from collections.abc import Iterator
from typing import Any

from skerry.config import Config
from skerry.diloco.merge.codecs import make_codec
from skerry.diloco.merge.lanes import lanes_of
from skerry.errors import InputError
from skerry.models.spec import ModelSpec
from skerry.parallel.budget import chunk_tokens, memory_choices, needs_fsdp
from skerry.parallel.mesh import Mesh, divisors, mesh_of

_MOMENTS = {"adamw": 2, "adam": 2, "muon": 2}


def _activations(
    config: Config, spec: ModelSpec, mesh: Mesh, tokens: int, element: int, on_cpu: bool
) -> tuple[float, float]:
    """Bytes that all the blocks keep for the backward pass, and those that one block needs during it."""
    compute, shapes = config.compute, spec.shapes()
    boxes = [box for name, shape in shapes.items() if spec.layer_of(name) == 0 for box in spec.matrices(name, shape)]
    # Each matrix has the model's width on one side. The widest other side is the feed-forward width.
    sides = [box.numel // spec.dim for box in boxes]
    ffn = max(sides)
    attention = sum(side for side in sides if side != ffn or ffn == spec.attention_width)
    eager = compute.compile is False
    # All that follows is in elements a token. The norms' outputs are gathered whole under TP; all else is split.
    if on_cpu:  # It forms the gated activations again in the backward pass and, compiled, the norms and rotations.
        split = (4 * spec.dim + 1.5 * attention if eager else attention) + 2 * ffn
    else:
        split = 2 * spec.dim + attention + (4 if eager else 3) * ffn
    whole = 2 * spec.dim + split / mesh.tp
    # Selective checkpointing keeps the block's input, attention's output, and every other product but the last.
    selective = (spec.dim + spec.attention_width + sum(sides[:-1:2])) / mesh.tp
    if mesh.tp > 1:
        selective += spec.dim / mesh.tp  # What the ranks have summed after attention.
    if eager:
        selective += spec.dim  # The last product too, which the compiler would see is not needed.
    kept = {"none": whole, "block": spec.dim / mesh.tp, "selective": selective}
    whole_blocks = spec.layers - spec.layers // compute.activation_checkpoint_every
    budgeted = whole * (1 if compute.memory_budget is None else max(compute.memory_budget, 0.1))
    each = budgeted if compute.activation_checkpoint == "none" else kept[compute.activation_checkpoint]
    total = whole_blocks * budgeted + (spec.layers - whole_blocks) * each + 3 * spec.dim
    return tokens * element * total, tokens * element * (whole - each + 3 * ffn / mesh.tp)


def memory(
    config: Config, spec: ModelSpec, mesh: Mesh, device_bytes: int, element: int, on_cpu: bool
) -> dict[str, float]:
    """One rank's bytes by kind. `peak` is less than their sum, since not all of them are held at once."""
    shapes, ranks = spec.shapes(), mesh.shard * mesh.tp
    count, head = spec.parameters, math.prod(shapes[spec.head]) / mesh.tp
    block = sum(math.prod(shape) for name, shape in shapes.items() if spec.layer_of(name) == 0) / mesh.tp
    root = count / mesh.tp - block * spec.layers
    moments: float = _MOMENTS.get(config.optim.name, bool(config.optim.momentum)) * count
    moments -= (spec.matmul_params - head * mesh.tp) * (config.optim.name == "muon")
    share = -(-config.data.batch_size // (mesh.replicate * mesh.shard))
    rows = min(config.data.micro_batch_size or share, share)
    tokens = rows * config.data.seq_len
    reshard, keeps = memory_choices(config, count, element, device_bytes, on_cpu)
    fsdp = needs_fsdp(config, mesh, reshard and element < 4)
    keeps = fsdp and keeps and rows < share

    logits = spec.vocab_size / mesh.tp
    if config.compute.loss in ("plain", "vocab-parallel", "compiled"):
        loss = tokens * logits * (2 * element if config.compute.loss == "compiled" else 12)
    else:
        held = min(tokens, chunk_tokens(config, spec.vocab_size, on_cpu)) * logits
        loss = 4 * head + held * (12 if config.compute.loss == "chunked" else element)
    kept, working = _activations(config, spec, mesh, tokens, element, on_cpu)
    resident = not config.parallel.cpu_offload
    if fsdp:
        gathered = element * (root + block * (min(3, spec.layers) if reshard else spec.layers + 1))
    else:
        gathered = element * count if element < 4 else 0
    kinds = {
        "weights": 4 * count / ranks * resident,
        "gradients": 4 * count / mesh.tp if keeps else 4 * count / ranks * resident,
        "optimizer": 4 * moments / ranks * resident,
        "gathered weights": gathered,
        "activations": kept,
        "loss": loss,
    }
    early = kinds["gradients"] * (rows < share)
    at_loss = kinds["gathered weights"] + early + kept + max(loss, element * head + working)
    # Last of all, the embedding's and the head's whole gradients are copied to be reduced.
    at_end = (
        kinds["gradients"]
        + (root * (element + 4) if fsdp else gathered)
        + element * head * (rows < share or spec.head == spec.embedding)
    )
    return kinds | {"peak": kinds["weights"] + kinds["optimizer"] + max(at_loss, at_end)}


def host_memory(config: Config, spec: ModelSpec, mesh: Mesh) -> dict[str, float]:
    diloco, each = config.diloco, 4 * spec.parameters / mesh.size
    lanes = 2 + diloco.outer.startswith("adam") + (diloco.codec != "none")
    in_flight = (2 + (diloco.codec != "none")) / (diloco.fragments or 1)
    state = each * mesh.replicate * (1 + _MOMENTS.get(config.optim.name, 1))
    return {
        "outer state": each * (lanes + in_flight),
        "offloaded": (state + each * mesh.replicate) * config.parallel.cpu_offload,
        "checkpoint copy": (state + each * lanes * bool(diloco.coordinator))
        * (config.checkpoint.enabled and config.checkpoint.asynchronous),
    }


def traffic(config: Config, spec: ModelSpec, islands: int, mbit: float) -> dict[str, float]:
    codec = make_codec(config.diloco)
    update = sum(codec.size(lane.length) for lane in lanes_of(spec))
    sent = update * (islands - 1) * (1 if config.diloco.codec == "topk" else 2 / islands)
    return {"islands": islands, "mbit": mbit, "bytes_sent": sent, "seconds": sent * 8 / (mbit * 1e6)}


def _remedies(config: Config, spec: ModelSpec, ranks: int) -> Iterator[tuple[dict[str, dict[str, Any]], int]]:
    """Ever stronger settings, each on top of those before, with the ranks that they need."""
    changes: dict[str, dict[str, Any]] = {"data": {}, "compute": {}, "parallel": {}}
    for section, key, value in (
        ("compute", "loss", "auto"),
        ("data", "micro_batch_size", 1),
        ("parallel", "replicate", 1),
        ("compute", "activation_checkpoint", "selective"),
        ("compute", "activation_checkpoint", "block"),
    ):
        if getattr(getattr(config, section), key) not in (value, "block"):
            changes[section][key] = value
            changes["parallel"] |= {"shard": None} if key == "replicate" else {}
            yield changes, ranks
    for more in (ranks << doubling for doubling in range(15)):
        for tp in (tp for tp in divisors(more) if config.parallel.tp <= tp <= 8):
            wider = {"tp": tp, "shard": None} if (more, tp) != (ranks, config.parallel.tp) else {}
            rows = {"batch_size": more // tp} if more // tp > config.data.batch_size else {}
            yield {**changes, "parallel": changes["parallel"] | wider, "data": changes["data"] | rows}, more


def plan(config: Config, spec: ModelSpec, ranks: int, device_bytes: int, islands: int, mbit: float) -> dict[str, Any]:
    on_cpu = config.compute.device == "cpu"
    element = 4 if config.compute.precision == "fp32" or (on_cpu and config.compute.precision == "auto") else 2
    mesh, data = mesh_of(config, ranks), config.data
    kinds = memory(config, spec, mesh, device_bytes, element, on_cpu)
    tokens = data.batch_size * data.seq_len
    flops = spec.flops(tokens, tokens * (data.seq_len + 1) // 2)
    steps = config.run.step_limit or (config.run.tokens and -(-config.run.tokens // (tokens * islands)))
    room = 0.92 * device_bytes  # The rest goes to the driver, the collectives and fragmentation.
    found = {
        "parameters": spec.parameters,
        "mesh": {"replicate": mesh.replicate, "shard": mesh.shard, "tp": mesh.tp},
        "precision": "fp32" if element == 4 else "bf16",
        "memory": kinds,
        "host_memory": host_memory(config, spec, mesh),
        "device_bytes": device_bytes,
        "fits": kinds["peak"] <= room,
        "flops_per_step": flops,
        "flops": steps and steps * flops,
        "round": traffic(config, spec, islands, mbit),
    }
    for changes, count in () if found["fits"] else _remedies(config, spec, ranks):
        try:
            other = config.replace(**changes)
            spec.check(other)
            peak = memory(other, spec, mesh_of(other, count), device_bytes, element, on_cpu)["peak"]
        except InputError:
            continue
        if peak <= room:
            settings = {f"{s}.{k}": v for s, keys in changes.items() for k, v in keys.items() if v is not None}
            return found | {"would_fit": {"ranks": count, "settings": settings, "peak": peak}}
    return found
