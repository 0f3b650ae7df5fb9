"""The bytes that one rank's device holds, worked out from a model's shapes alone."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from skerry.arithmetic import ceil_div
from skerry.config import Config
from skerry.config.compute import Precision
from skerry.config.objective import WAYS_APART
from skerry.fitting.host import BF16, FP32, reference_bytes, weight_bytes
from skerry.models.on_host import bytes_on_host, streamed_bytes
from skerry.models.spec import ModelSpec
from skerry.optim.size import state_values
from skerry.parallel.budget import MemoryChoices, chunk_tokens, memory_choices, needs_fsdp, needs_room
from skerry.parallel.mesh import Mesh

# Unfused cross-entropy holds three fp32 values a logit: itself, its log-softmax and its gradient.
_BYTES_PER_PLAIN_LOGIT = 3 * FP32
# The rest of a device's memory goes to the driver, the collectives and fragmentation.
_USABLE_SHARE = 0.92
# The tests hold a planned peak within this factor of the real one.
_LARGEST_ERROR = 1.15
_MOST_AT_ONCE = 256

DeviceUse = Literal["weights", "gradients", "optimizer", "gathered weights", "activations", "loss", "peak"]


class Device(NamedTuple):
    bytes: int
    free: float
    precision: Precision
    is_cpu: bool
    may_offload: bool = False
    """Whether its host could hold the weights, the gradients and the optimizer."""
    sharers: int = 1
    """The ranks, of any island, that compute on it."""
    host_room: float = 0
    """The bytes of frozen weights that its host could hold."""

    @property
    def element(self) -> int:
        """The bytes of one value in the precision that a step computes in."""
        return FP32 if self.precision == "fp32" else BF16

    @property
    def usable(self) -> float:
        return _USABLE_SHARE * self.free

    def is_hopeless(self, peak: float) -> bool:
        """Whether a run with this planned peak is not even worth a try. A CPU may have swap."""
        return peak > _LARGEST_ERROR * self.free and not self.is_cpu


class Work(NamedTuple):
    """One rank's share of a step."""

    micro_batches: int
    tokens: int
    """Of one micro-batch, before TP splits them."""


def work_of(config: Config, mesh: Mesh) -> Work:
    rows = ceil_div(config.data.batch_size, mesh.data_size)
    micro_batch_rows = min(config.data.micro_batch_size or rows, rows)
    if config.objective.name == "grpo":  # At most, since a row may hold several answers.
        rows *= config.objective.group_size
    return Work(ceil_div(rows, micro_batch_rows), micro_batch_rows * config.data.seq_len // mesh.cp)


class _Widths(NamedTuple):
    """Of a block's matrices, each of which has the model's width on its other side."""

    sides: list[int]
    """Of those that every token meets, in order."""
    attention: int
    ffn: int
    """0 with experts."""
    expert: int
    normed_heads: int


class _Activations(NamedTuple):
    kept: float  # By all the blocks, for the backward pass.
    working: float  # By one block, during its backward pass.


@dataclass
class Footprint:
    """Keeps what no layout changes, since a search asks about thousands."""

    config: Config
    spec: ModelSpec
    device: Device
    compiled: bool

    def with_device(self, **changes: Any) -> "Footprint":
        return replace(self, device=self.device._replace(**changes))

    @cached_property
    def _state_values(self) -> int:
        return state_values(self.config.optim, self.spec)

    @cached_property
    def _outside_blocks(self) -> dict[str, int]:
        return {
            name: math.prod(shape) for name, shape in self.spec.shapes().items() if self.spec.layer_of(name) is None
        }

    @cached_property
    def _widths(self) -> _Widths:
        spec = self.spec.untuned
        last = {name: shape for name, shape in spec.shapes().items() if spec.layer_of(name) == spec.layers - 1}
        of_experts = {name for name in last if spec.experts and spec.is_of_experts(name)}
        sides = [
            box.numel // spec.dim for name in last if name not in of_experts for box in spec.matrices(name, last[name])
        ]
        expert = sum(math.prod(last[name]) for name in of_experts) // (3 * spec.dim * (spec.experts or 1))
        ffn = 0 if expert else max(sides, default=0)
        attention = sum(side for side in sides if side != ffn or ffn == spec.attention_width)
        normed_heads = sum(sides[:2]) if any(".q_norm." in name for name in last) else 0
        return _Widths(sides, attention, ffn, expert, normed_heads)

    def _experts(self, mesh: Mesh) -> _Activations:
        """In elements for each of the tokens that a rank routes."""
        spec = self.spec
        expert = self._widths.expert
        choices = spec.experts_per_token
        routing = 2 * spec.experts * FP32 / self.device.element
        # With peers there is room for all their tokens, but the first product is formed again, and not kept.
        rows = mesh.ep * min(choices, spec.experts // mesh.ep)
        kept = mesh.ep * spec.dim + routing + (2 * expert * choices if mesh.ep == 1 else 0)
        if self.device.is_cpu:  # It takes one expert at a time.
            return _Activations(kept, working=2 * mesh.ep * spec.dim)
        return _Activations(kept, working=2 * expert * rows + mesh.ep * (choices + 2) * spec.dim)

    def _activations(self, config: Config, mesh: Mesh) -> _Activations:
        spec = self.spec
        compute = config.compute
        eager = not self.compiled
        sides, attention, ffn, expert, normed_heads = self._widths

        # Sizes from here on are in elements a token.
        # A CPU forms the gated activations again in the backward pass and, compiled, the norms and rotations too.
        if self.device.is_cpu and eager:
            split = 4 * spec.dim + 1.5 * attention + 2 * ffn + 2 * normed_heads
        elif self.device.is_cpu:
            split = attention + 2 * ffn
        elif eager:
            split = 2 * spec.dim + attention + 4 * ffn + normed_heads
        else:
            split = 2 * spec.dim + attention + 3 * ffn + normed_heads
        if mesh.cp > 1:
            split += spec.attention_width  # Attention's output, both by heads and by tokens.
        if config.objective.shares_prompts:  # Attention has each row several times.
            ways = WAYS_APART if config.objective.name == "grpo" else 2
            split += (ways - 1) * (attention + spec.attention_width)
        experts = self._experts(mesh) if expert else _Activations(0, 0)
        # The norms' outputs are gathered whole under TP, but before experts. All else is split.
        whole_block = (1 if expert else 2) * spec.dim + (split + experts.kept) / mesh.tp

        plain_block = whole_block
        if compute.memory_budget is not None:
            plain_block *= max(compute.memory_budget, 0.1)

        if not compute.recomputes:
            checkpointed_block = plain_block
        elif compute.activation_checkpoint == "block":
            checkpointed_block = spec.dim / mesh.tp  # Its input alone.
        else:
            # Selective checkpointing keeps the block's input, attention's output, and every other product but the last.
            checkpointed_block = (spec.dim + spec.attention_width + sum(sides[:-1:2])) / mesh.tp
            if mesh.tp > 1:
                checkpointed_block += spec.dim / mesh.tp  # What the ranks have summed after attention.
            if eager and not expert:
                checkpointed_block += spec.dim  # The last product too, which the compiler would see is not needed.

        checkpointed_layers = spec.layers // compute.activation_checkpoint_every
        plain_layers = spec.layers - checkpointed_layers
        outside_blocks = 3 * spec.dim
        kept = plain_layers * plain_block + checkpointed_layers * checkpointed_block + outside_blocks

        recomputed = whole_block - checkpointed_block
        working = recomputed + (3 * ffn + experts.working) / mesh.tp
        token_bytes = work_of(config, mesh).tokens * self.device.element
        return _Activations(kept=token_bytes * kept, working=token_bytes * working)

    def _loss_bytes(self, config: Config, mesh: Mesh) -> float:
        spec = self.spec
        element = self.device.element
        tokens = work_of(config, mesh).tokens
        kind = config.compute.loss
        logits_per_token = spec.vocab_size / mesh.tp
        if kind in ("plain", "vocab-parallel"):
            return tokens * logits_per_token * _BYTES_PER_PLAIN_LOGIT
        if kind == "compiled":
            return tokens * logits_per_token * (2 * element)  # The logits and their gradient.

        # The other losses hold one chunk's logits, and sum the head's gradient over the chunks in fp32.
        logits = min(tokens, chunk_tokens(config, spec.vocab_size, self.device.is_cpu)) * logits_per_token
        bytes_per_logit = _BYTES_PER_PLAIN_LOGIT if kind == "chunked" else element
        head = math.prod(spec.shapes()[spec.head]) / mesh.tp if spec.trains(spec.head) else 0
        return FP32 * head + logits * bytes_per_logit

    @cached_property
    def _decoded_bytes(self) -> int:
        """A product holds its whole weight decoded, except that a CPU takes one expert at a time."""
        packings = self.spec.packings.values()
        values = (own.outputs * own.inputs * (1 if self.device.is_cpu else own.matrices) for own in packings)
        return self.device.element * max(values, default=0)

    def _saved_by_host(self, config: Config) -> int:
        """Streamed blocks take turns at two slots on the device."""
        blocks, embedding = config.parallel.host_blocks, config.parallel.host_embedding
        slots = sorted(streamed_bytes(self.spec, blocks, self.device.element))[-2:]
        return bytes_on_host(self.spec, blocks, embedding, self.device.element) - len(slots) * max(slots, default=0)

    def answers_at_once(self, config: Config, mesh: Mesh, tokens: int) -> int:
        """As many of so many `tokens` as fit the memory that a step's gradients and activations leave meanwhile."""
        spec = self.spec
        widths = self._widths
        memory = self.memory(config, mesh)
        spare = self.device.usable - memory["weights"] - memory["optimizer"] - memory["gathered weights"]
        keys_and_values = max(widths.attention - 2 * spec.attention_width, spec.attention_width / 4)
        # One block at a time works on the prompts, and holds a second copy of its cache while that grows.
        working = widths.attention + 3 * (widths.ffn or widths.expert * spec.experts_per_token) + 4 * spec.dim
        by_token = self.device.element * ((spec.layers + 1) * keys_and_values + working)
        an_answer = (tokens * by_token + 4 * FP32 * spec.vocab_size) / mesh.tp
        fitting = max(1, min(_MOST_AT_ONCE, int((spare - self._decoded_bytes) / an_answer)))
        return 1 << fitting.bit_length() - 1  # So that a little more or less free memory seldom changes it.

    def choices(self, config: Config, mesh: Mesh) -> MemoryChoices:
        device = self.device
        return memory_choices(config, self.spec.counts.gathered(mesh), device.element, device.bytes, device.is_cpu)

    def memory(self, config: Config, mesh: Mesh) -> dict[DeviceUse, float]:
        """By use. `peak` is less than their sum, since not all of them are held at once."""
        spec = self.spec
        element = self.device.element
        trained = spec.counts.trained
        # Parameters that a rank computes with: in all, and outside the blocks. And the bytes of one block's.
        own = spec.counts.gathered(mesh)
        root = sum(self._outside_blocks.values()) / mesh.tp
        block_bytes = (element * (own.parameters - root - spec.counts.packed) + spec.counts.packed_bytes) / spec.layers
        trained_root = sum(size for name, size in self._outside_blocks.items() if spec.trains(name)) / mesh.tp
        head = self._outside_blocks[spec.head] / mesh.tp
        trained_head = head if spec.trains(spec.head) else 0

        accumulates = work_of(config, mesh).micro_batches > 1
        reshard, keep_gradients = self.choices(config, mesh)
        mixed_precision = element < FP32
        fsdp = needs_fsdp(config, mesh, reshard and mixed_precision and needs_room(trained, spec.counts.parameters))

        if config.parallel.cpu_offload:
            weights = 0.0
            optimizer = 0.0
            gradients = 0.0
        else:
            weights = weight_bytes(spec, element) / mesh.replica_size - self._saved_by_host(config)
            optimizer = (FP32 * self._state_values + reference_bytes(config, spec, element)) / mesh.replica_size
            gradients = FP32 * trained / mesh.replica_size
        if fsdp and keep_gradients and accumulates:
            gradients = FP32 * own.trained  # They stay whole until the last micro-batch.

        if fsdp:
            gathered_blocks = min(3, spec.layers) if reshard else spec.layers + 1
            gathered = element * root + block_bytes * gathered_blocks
        elif mixed_precision:
            gathered = element * trained  # A bf16 copy of each.
        else:
            gathered = 0

        activations = self._activations(config, mesh)
        loss = self._loss_bytes(config, mesh)
        head_gradient = element * trained_head
        # FSDP reduces an untied head's gradient, and frees its weights, as soon as the loss is done with them.
        is_head_early = fsdp and spec.head != spec.embedding

        # Memory peaks at one of three moments. The first is around the loss, when all the activations are still held.
        earlier_gradients = gradients if accumulates else 0.0
        in_backward = head_gradient + activations.working + self._decoded_bytes
        at_loss = gathered + earlier_gradients + activations.kept + max(loss, in_backward)

        # The second is in the first block's backward pass. FSDP then has that block's whole gradients, and the copy
        # of the next block's that is being reduced.
        block_gradients = (own.trained - trained_root) / spec.layers * (element + FP32) if fsdp else 0
        still_gathered = element * root + 2 * block_bytes if fsdp else gathered
        at_first_block = gradients + still_gathered + block_gradients + in_backward
        if is_head_early:
            at_first_block -= element * head + head_gradient

        # The third is last of all, when the whole gradients outside the blocks are copied to be reduced.
        reduced_last = trained_root - trained_head if is_head_early else trained_root
        at_end = gradients + (reduced_last * (element + FP32) if fsdp else gathered)
        if accumulates or spec.head == spec.embedding:
            at_end += head_gradient  # A new gradient stands beside the one that it is added to.

        return {
            "weights": weights,
            "gradients": gradients,
            "optimizer": optimizer,
            "gathered weights": gathered,
            "activations": activations.kept,
            "loss": loss,
            "peak": weights + optimizer + max(at_loss, at_first_block, at_end),
        }

    def peak_and_reserved(self, config: Config, mesh: Mesh) -> tuple[float, float]:
        """FSDP's gradients have a pool of their own. The allocator can free it, but then waits for the device."""
        memory = self.memory(config, mesh)
        is_pooled = mesh.size > 1 and work_of(config, mesh).micro_batches == 1 and not self.device.is_cpu
        return memory["peak"], memory["peak"] + (memory["gradients"] if is_pooled else 0)
