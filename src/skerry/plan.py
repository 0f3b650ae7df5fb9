"""A run's memory, FLOPs and traffic, worked out from its shapes alone.

Memory is in bytes for one rank. `element` is the size in bytes of one value in the precision that a step computes in.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, NotRequired, TypedDict

from pydantic import JsonValue

from skerry.arithmetic import ceil_div
from skerry.config import Config
from skerry.config.run import RunConfig
from skerry.diloco.merge.footprint import sent_bytes, update_bytes
from skerry.diloco.store.costs import Requests, requests_a_round
from skerry.errors import InputError
from skerry.models.spec import ModelSpec
from skerry.optim.size import state_values
from skerry.parallel.budget import chunk_tokens, memory_choices, needs_fsdp, needs_room
from skerry.parallel.mesh import Mesh, divisors, mesh_of
from skerry.training.room import HostUse, Machine, host_memory, needed_bytes, weight_bytes, what_would_fit

_FP32 = 4
_BF16 = 2
# Unfused cross-entropy holds three fp32 values a logit: itself, its log-softmax and its gradient.
_BYTES_PER_PLAIN_LOGIT = 3 * _FP32
# The rest of a device's memory goes to the driver, the collectives and fragmentation.
_USABLE_SHARE = 0.92
# The search for a layout that fits stops at 16,384 times the ranks, and keeps TP within one machine.
_MOST_DOUBLINGS = 14
_MOST_TP = 8

DeviceUse = Literal["weights", "gradients", "optimizer", "gathered weights", "activations", "loss", "peak"]


class Traffic(TypedDict):
    """What one island moves in a round, and how long the sending takes on an uplink of `mbit` Mbit/s."""

    islands: int
    mbit: float
    bytes_sent: float
    bytes_received: float
    seconds: float
    requests: NotRequired[Requests]


class Alternative(TypedDict):
    """A way to make a run fit."""

    ranks: int
    settings: dict[str, JsonValue]  # By dotted key.
    peak: float


class HostVerdict(TypedDict):
    """Whether a machine with `ranks` ranks and `bytes` of host memory has enough."""

    ranks: int
    needed: float
    bytes: float
    fits: bool
    would_fit: NotRequired[Alternative]


class Plan(TypedDict):
    """What `skerry plan --json` prints."""

    parameters: int
    trained_parameters: int
    mesh: dict[Literal["replicate", "shard", "tp"], int]
    precision: Literal["fp32", "bf16"]
    memory: dict[DeviceUse, float]
    host_memory: dict[HostUse, float]
    device_bytes: int
    fits: bool
    flops_per_step: float
    flops: float | None  # None when the length is in epochs, which only the data could turn into steps.
    round: Traffic
    would_fit: NotRequired[Alternative]
    host: NotRequired[HostVerdict]


class _Activations(NamedTuple):
    kept: float  # By all the blocks, for the backward pass.
    working: float  # By one block, during its backward pass.


def _activations(config: Config, spec: ModelSpec, mesh: Mesh, tokens: int, element: int, on_cpu: bool) -> _Activations:
    compute = config.compute
    eager = compute.compile is False

    # Each matrix has the model's width on one side. The widest other side is the feed-forward width.
    sides: list[int] = []
    for name, shape in spec.shapes().items():
        if spec.layer_of(name) == 0:
            sides += [box.numel // spec.dim for box in spec.matrices(name, shape)]
    ffn = max(sides)
    attention = sum(side for side in sides if side != ffn or ffn == spec.attention_width)

    # Sizes from here on are in elements a token.
    # A CPU forms the gated activations again in the backward pass and, compiled, the norms and rotations too.
    if on_cpu and eager:
        split = 4 * spec.dim + 1.5 * attention + 2 * ffn
    elif on_cpu:
        split = attention + 2 * ffn
    elif eager:
        split = 2 * spec.dim + attention + 4 * ffn
    else:
        split = 2 * spec.dim + attention + 3 * ffn
    # The two norms' outputs are gathered whole under TP. All else is split.
    whole_block = 2 * spec.dim + split / mesh.tp

    plain_block = whole_block
    if compute.memory_budget is not None:
        plain_block *= max(compute.memory_budget, 0.1)

    if compute.activation_checkpoint == "none":
        checkpointed_block = plain_block
    elif compute.activation_checkpoint == "block":
        checkpointed_block = spec.dim / mesh.tp  # Its input alone.
    else:
        # Selective checkpointing keeps the block's input, attention's output, and every other product but the last.
        checkpointed_block = (spec.dim + spec.attention_width + sum(sides[:-1:2])) / mesh.tp
        if mesh.tp > 1:
            checkpointed_block += spec.dim / mesh.tp  # What the ranks have summed after attention.
        if eager:
            checkpointed_block += spec.dim  # The last product too, which the compiler would see is not needed.

    checkpointed_layers = spec.layers // compute.activation_checkpoint_every
    plain_layers = spec.layers - checkpointed_layers
    outside_blocks = 3 * spec.dim
    kept = plain_layers * plain_block + checkpointed_layers * checkpointed_block + outside_blocks

    recomputed = whole_block - checkpointed_block
    working = recomputed + 3 * ffn / mesh.tp
    return _Activations(kept=tokens * element * kept, working=tokens * element * working)


def _loss_bytes(config: Config, spec: ModelSpec, mesh: Mesh, tokens: int, element: int, on_cpu: bool) -> float:
    kind = config.compute.loss
    logits_per_token = spec.vocab_size / mesh.tp
    if kind in ("plain", "vocab-parallel"):
        return tokens * logits_per_token * _BYTES_PER_PLAIN_LOGIT
    if kind == "compiled":
        return tokens * logits_per_token * (2 * element)  # The logits and their gradient.

    # The other losses hold one chunk's logits, and sum the head's gradient over the chunks in fp32.
    logits = min(tokens, chunk_tokens(config, spec.vocab_size, on_cpu)) * logits_per_token
    bytes_per_logit = _BYTES_PER_PLAIN_LOGIT if kind == "chunked" else element
    head = math.prod(spec.shapes()[spec.head]) / mesh.tp if spec.trains(spec.head) else 0
    return _FP32 * head + logits * bytes_per_logit


def memory(
    config: Config, spec: ModelSpec, mesh: Mesh, device_bytes: int, element: int, on_cpu: bool
) -> dict[DeviceUse, float]:
    """One rank's bytes by use. `peak` is less than their sum, since not all of them are held at once."""
    # Parameters in one TP rank's slice of one block, and of all that is outside the blocks.
    shapes = spec.shapes()
    trained = spec.trained_parameters
    block = sum(math.prod(shape) for name, shape in shapes.items() if spec.layer_of(name) == 0) / mesh.tp
    root = spec.parameters / mesh.tp - block * spec.layers
    outside_blocks = {name: shape for name, shape in spec.trained_shapes().items() if spec.layer_of(name) is None}
    trained_root = sum(map(math.prod, outside_blocks.values())) / mesh.tp
    trained_head = math.prod(outside_blocks.get(spec.head, (0,))) / mesh.tp

    rows = ceil_div(config.data.batch_size, mesh.replicate * mesh.shard)
    micro_batch_rows = min(config.data.micro_batch_size or rows, rows)
    accumulates = micro_batch_rows < rows
    tokens = micro_batch_rows * config.data.seq_len

    reshard, keep_gradients = memory_choices(config, spec.parameters, trained, element, device_bytes, on_cpu)
    mixed_precision = element < _FP32
    fsdp = needs_fsdp(config, mesh, reshard and mixed_precision and needs_room(trained, spec.parameters))

    if config.parallel.cpu_offload:
        weights = 0.0
        optimizer = 0.0
        gradients = 0.0
    else:
        ranks_per_copy = mesh.shard * mesh.tp
        weights = weight_bytes(spec, element) / ranks_per_copy
        optimizer = _FP32 * state_values(config.optim, spec) / ranks_per_copy

        gradients = _FP32 * trained / ranks_per_copy
    if fsdp and keep_gradients and accumulates:
        gradients = _FP32 * trained / mesh.tp  # They stay whole until the last micro-batch.

    if fsdp:
        gathered_blocks = min(3, spec.layers) if reshard else spec.layers + 1
        gathered = element * (root + block * gathered_blocks)
    elif mixed_precision:
        gathered = element * trained  # A bf16 copy of each.
    else:
        gathered = 0

    activations = _activations(config, spec.untuned, mesh, tokens, element, on_cpu)
    loss = _loss_bytes(config, spec, mesh, tokens, element, on_cpu)
    head_gradient = element * trained_head

    # Memory peaks at one of two moments. The first is around the loss, when all the activations are still held.
    earlier_gradients = gradients if accumulates else 0.0
    at_loss = gathered + earlier_gradients + activations.kept + max(loss, head_gradient + activations.working)

    # The second is last of all, when the embedding's and the head's whole gradients are copied to be reduced.
    at_end = gradients + (trained_root * (element + _FP32) if fsdp else gathered)
    if accumulates or spec.head == spec.embedding:
        at_end += head_gradient  # A new gradient stands beside the one that it is added to.

    return {
        "weights": weights,
        "gradients": gradients,
        "optimizer": optimizer,
        "gathered weights": gathered,
        "activations": activations.kept,
        "loss": loss,
        "peak": weights + optimizer + max(at_loss, at_end),
    }


def traffic(config: Config, spec: ModelSpec, ranks: int, islands: int, mbit: float) -> Traffic:
    diloco = config.diloco
    update = update_bytes(diloco, spec, islands)
    sent = update if diloco.store else sent_bytes(diloco, spec, islands)
    received = update * (islands - 1) if diloco.store else sent
    found = Traffic(islands=islands, mbit=mbit, bytes_sent=sent, bytes_received=received, seconds=sent * 8e-6 / mbit)
    if diloco.store:
        found["requests"] = requests_a_round(diloco, update, islands, ranks)
    return found


def host_verdict(config: Config, spec: ModelSpec, ranks: int, islands: int, machine: Machine) -> HostVerdict:
    mesh = mesh_of(config, ranks)
    needed = needed_bytes(config, spec, mesh, islands, machine)
    verdict = HostVerdict(ranks=machine.ranks, needed=needed, bytes=machine.bytes, fits=needed <= machine.bytes)
    if not verdict["fits"] and (saving := what_would_fit(config, spec, mesh, islands, machine)):
        verdict["would_fit"] = Alternative(ranks=ranks, settings=saving.settings, peak=saving.bytes)
    return verdict


@dataclass(frozen=True)
class _Remedy:
    """A count of ranks, and the keys to change in three sections of the config. None unsets a key."""

    ranks: int
    data: dict[str, JsonValue] = field(default_factory=dict)
    compute: dict[str, JsonValue] = field(default_factory=dict)
    parallel: dict[str, JsonValue] = field(default_factory=dict)

    def applied_to(self, config: Config) -> Config:
        return config.replace(data=self.data, compute=self.compute, parallel=self.parallel)

    def settings(self) -> dict[str, JsonValue]:
        """By dotted key, without the keys that are unset."""
        sections = {"data": self.data, "compute": self.compute, "parallel": self.parallel}
        return {
            f"{section}.{key}": value
            for section, keys in sections.items()
            for key, value in keys.items()
            if value is not None
        }


def _remedies(config: Config, ranks: int) -> Iterator[_Remedy]:
    """Ever stronger remedies. Each setting is on top of those before, and more ranks come last."""
    remedy = _Remedy(ranks)
    if config.compute.loss != "auto":
        remedy = replace(remedy, compute={"loss": "auto"})
        yield remedy
    if config.data.micro_batch_size != 1:
        remedy = replace(remedy, data={"micro_batch_size": 1})
        yield remedy
    if config.parallel.replicate != 1:
        remedy = replace(remedy, parallel={"replicate": 1, "shard": None})
        yield remedy
    if config.compute.activation_checkpoint == "none":
        remedy = replace(remedy, compute=remedy.compute | {"activation_checkpoint": "selective"})
        yield remedy
    if config.compute.activation_checkpoint != "block":
        remedy = replace(remedy, compute=remedy.compute | {"activation_checkpoint": "block"})
        yield remedy

    for doublings in range(_MOST_DOUBLINGS + 1):
        more_ranks = ranks * 2**doublings
        for tp in divisors(more_ranks):
            if not config.parallel.tp <= tp <= _MOST_TP:
                continue
            parallel = dict(remedy.parallel)
            if more_ranks != ranks or tp != config.parallel.tp:
                parallel |= {"tp": tp, "shard": None}
            data = dict(remedy.data)
            data_ranks = more_ranks // tp
            if data_ranks > config.data.batch_size:
                data["batch_size"] = data_ranks  # Each needs a row.
            yield replace(remedy, ranks=more_ranks, data=data, parallel=parallel)


def _mildest_alternative(
    config: Config, spec: ModelSpec, ranks: int, device_bytes: int, element: int, on_cpu: bool
) -> Alternative | None:
    for remedy in _remedies(config, ranks):
        try:
            changed = remedy.applied_to(config)
            spec.check(changed)
            peak = memory(changed, spec, mesh_of(changed, remedy.ranks), device_bytes, element, on_cpu)["peak"]
        except InputError:
            continue  # The model cannot be laid out this way.
        if peak <= _USABLE_SHARE * device_bytes:
            return Alternative(ranks=remedy.ranks, settings=remedy.settings(), peak=peak)
    return None


def _steps(run: RunConfig, tokens_per_step: int) -> int | None:
    if run.step_limit:
        return run.step_limit
    if run.tokens:
        return ceil_div(run.tokens, tokens_per_step)
    return None


def plan(config: Config, spec: ModelSpec, ranks: int, device_bytes: int, islands: int, mbit: float) -> Plan:
    """For one of `islands` like islands, each with `ranks` devices and an uplink of `mbit` Mbit/s."""
    compute = config.compute
    on_cpu = compute.device == "cpu"
    in_fp32 = compute.precision == "fp32" or (on_cpu and compute.precision == "auto")
    element = _FP32 if in_fp32 else _BF16
    mesh = mesh_of(config, ranks)
    device_memory = memory(config, spec, mesh, device_bytes, element, on_cpu)

    tokens = config.data.batch_size * config.data.seq_len
    # At most, each token attends to itself and to all before it in its row.
    attended_pairs = tokens * (config.data.seq_len + 1) // 2
    flops_per_step = spec.flops(tokens, attended_pairs)
    steps = _steps(config.run, tokens * islands)

    found = Plan(
        parameters=spec.parameters,
        trained_parameters=spec.trained_parameters,
        mesh={"replicate": mesh.replicate, "shard": mesh.shard, "tp": mesh.tp},
        precision="fp32" if in_fp32 else "bf16",
        memory=device_memory,
        host_memory=host_memory(config, spec, mesh, islands),
        device_bytes=device_bytes,
        fits=device_memory["peak"] <= _USABLE_SHARE * device_bytes,
        flops_per_step=flops_per_step,
        flops=None if steps is None else steps * flops_per_step,
        round=traffic(config, spec, ranks, islands, mbit),
    )
    if not found["fits"]:
        alternative = _mildest_alternative(config, spec, ranks, device_bytes, element, on_cpu)
        if alternative is not None:
            found["would_fit"] = alternative
    return found
