"""A `transformers` model as a Network: stopped before its head, and kept apart by document."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from skerry.batch import Batch, Shared
from skerry.config import Config
from skerry.errors import InputError, first_line
from skerry.models.adapters import TokenRows
from skerry.models.attention import Attention, Math, SharedPrompts, choose_attention, flex_tiles, kernel_width
from skerry.models.balancing import Balancer, weight_for
from skerry.models.head import Head
from skerry.models.hf import attention
from skerry.models.hf.apart import each_row, in_own_rows, row_by_row
from skerry.models.hf.architecture import Architecture
from skerry.models.hf.continuing import Continuation
from skerry.models.hf.experts import use_grouped_kernels
from skerry.models.hf.hybrids import Hybrid
from skerry.models.hf.rope import RopeByDocument
from skerry.models.hf.routers import Routers, routers_in
from skerry.models.hf.splitting import split
from skerry.models.network import Network, embedded_on_host, with_exact_gradient
from skerry.parallel import flash
from skerry.parallel.device import is_out_of_memory
from skerry.parallel.toolchain import missing_tool
from skerry.parallel.world import World

log = logging.getLogger(__name__)
# transformers' name for each value of compute.attention.
_KERNELS = {"auto": None, "varlen": None, "sdpa": "sdpa", "flex": "flex_attention", "math": "eager"}


def _sum_exactly(embedding: Any, vocab_size: int) -> None:
    plain = embedding.forward
    embedding.forward = lambda ids: with_exact_gradient(plain(ids), ids, vocab_size)


class TransformersNetwork(Network):
    draws_random_numbers = True

    def __init__(
        self, architecture: Architecture, config: Config, world: World, dtype: torch.dtype, compiled: bool
    ) -> None:
        super().__init__()
        self._config = config
        self._world = world
        self._dtype = dtype
        self._compiled = compiled
        self._architecture = architecture
        self._tp = world.tp
        kernel = _KERNELS[config.compute.attention]
        options = {"attn_implementation": kernel} if kernel else {}
        self.core: Any = architecture.instantiate(**options)
        for module in self.core.modules():
            for name, buffer in module.named_buffers(recurse=False):
                module._buffers[name] = buffer.to(world.device)
        use_grouped_kernels(self.core)
        if world.device.type == "cpu" and dtype != torch.float32:
            _sum_exactly(self.core.get_input_embeddings(), architecture.vocab_size)
        if world.tp.size > 1:
            split(self.core, architecture, world.tp)

        text = architecture.text
        self._softcap = getattr(text, "final_logit_softcapping", None)
        self._scale = (getattr(text, "logit_scale", None) or 1) / (getattr(text, "logits_scaling", None) or 1)

        self._own_attention = self.core.config._attn_implementation if kernel != "flex_attention" else "eager"
        self._continuation: Continuation | None = None
        self._takes_any_rows: bool | None = None
        self._hybrid = Hybrid.of(self.core, text, world.device, dtype)
        self._rope = RopeByDocument(self.core, config.data.seq_len)
        self._balance_loss = weight_for(config, architecture.balance_loss)
        self._routers = None
        if architecture.experts and (routers := routers_in(self.core, architecture.blocks)):
            self._routers = Routers(routers, architecture.experts_per_token)
            self.balancer = Balancer(self._balance_loss)
        if hasattr(text, "output_router_logits"):  # Where its routers are not known, the model's own loss serves.
            self.core.config.get_text_config().output_router_logits = not self._routers and bool(self._balance_loss)

        # The native kernel for each window, where `ready` finds that they can serve.
        self._kernel_for: Callable[[int | None], Attention] | None = None
        # With a mask on some micro-batches and none on others, the blocks would compile twice. And with no mask,
        # transformers hands grouped heads to SDPA, which without FlashAttention gives them the quadratic kernel.
        heads = architecture.heads
        grouped = architecture.kv_heads != heads
        quadratic = grouped and not flash.works(world.device, dtype, architecture.attention_width // heads)
        self._always_masks = world.device.type == "cuda" and (config.data.masks_documents or quadratic)
        self._flex_tiles = flex_tiles(world.device, architecture.attention_width // heads) if heads else None

        # `ready` finds out whether each document needs its own row, and whether only the model can make its logits.
        self._apart = False
        self._own_logits = False
        # The head is replaced by a tap that gives the model these few logits, to see what it does to them.
        self._hidden: list[torch.Tensor] = []
        self._ramp = torch.linspace(-64, 64, 9, device=world.device).view(1, 1, -1)
        self.core.get_output_embeddings().forward = self._tap
        self.core.train()

    def _tap(self, hidden: torch.Tensor) -> torch.Tensor:
        self._hidden.append(hidden)
        return self._ramp.clone()

    def blocks(self) -> list[nn.Module]:
        return list(self.core.get_submodule(self._architecture.blocks))

    def train_tokens(self, tokens: TokenRows) -> None:
        super().train_tokens(tokens)

        def add_rows(embedding: Any, inputs: tuple[torch.Tensor], embedded: torch.Tensor) -> torch.Tensor:
            return embedded + tokens.embedded(inputs[0], embedding.token_rows.weight) * getattr(
                embedding, "embed_scale", 1
            )

        if tokens.embedding is not None:
            tokens.embedding.register_forward_hook(add_rows)

    def leave_embedding_on_host(self) -> None:
        embedding = self.core.get_input_embeddings()
        embedding.padding_idx = None
        own_forward = embedding.forward

        def forward(ids: torch.Tensor) -> torch.Tensor:
            """The module's own code runs, since it may scale what it looks up."""
            table = embedding.weight
            embedding._parameters["weight"] = embedded_on_host(table, ids, self._batch)
            try:
                return own_forward(torch.arange(ids.numel(), device=ids.device).view_as(ids))
            finally:
                embedding._parameters["weight"] = table

        embedding.forward = forward

    def passes(self, batches: list[Batch]) -> list[Batch]:
        if self._regroups:
            return in_own_rows(batches, self._world.host)
        return row_by_row(batches, self._world.host) if self._takes_one_row else batches

    @property
    def _takes_one_row(self) -> bool:
        return bool(self._hybrid and self._hybrid.has_index)

    @property
    def _regroups(self) -> bool:
        return self._apart and self._config.data.masks_documents

    @contextmanager
    def continuing(self) -> Iterator[None]:
        in_training = self.core.config._attn_implementation
        self.core.set_attn_implementation(self._own_attention)
        self._continuation = Continuation(self.core, is_padded=bool(self._takes_any_rows))
        self._rope.batch = None
        try:
            yield
        finally:
            self._continuation = None
            self.core.set_attn_implementation(in_training)

    def keep_rows(self, rows: torch.Tensor) -> None:
        assert self._continuation
        self._continuation.keep_rows(rows)

    def takes_any_rows(self) -> bool:
        if self._takes_any_rows is None:
            self._takes_any_rows = self._world.host.broadcast(not self._apart and self._ignores_padding())
        return bool(self._takes_any_rows)

    def _ignores_padding(self) -> bool:
        """Tries one row alone, and then after padding and beside another, from which its cache is taken apart."""

        def last_hidden(inputs: list[list[int]], positions: list[list[int]]) -> torch.Tensor:
            ids, own_positions = (torch.tensor(own, device=self._world.device) for own in (inputs, positions))
            return self(Batch(ids, ids, own_positions, None), lambda hidden, head, targets: hidden[-1].float())[0]

        with self.continuing():
            alone = last_hidden([[1, 2, 3]], [[0, 1, 2]])
        self._takes_any_rows = True
        try:
            with self.continuing():
                last_hidden([[4, 5, 1, 2], [7, 6, 5, 4]], [[0, 0, 0, 1], [0, 1, 2, 3]])
                self.keep_rows(torch.tensor([1, 0, 0], device=self._world.device))
                return not self._differ(alone, last_hidden([[1], [2], [3]], [[4], [2], [2]]))
        except Exception as error:  # It is the model's own code.
            if is_out_of_memory(error):
                raise
            return False

    def _visible(self, batch: Batch, window: int | None) -> attention.Visible:
        assert self._kernel_for
        kernel = self._kernel_for(window)
        return attention.Visible(kernel, kernel.documents(batch))

    def _run(self, batch: Batch) -> Any:
        self._batch = batch
        if self._continuation:
            return self._continuation(batch.inputs, batch.positions)
        self._rope.batch = batch
        if self._kernel_for:
            attention.mask_with(partial(self._visible, batch))
        packed = not self._kernel_for and (self._always_masks or batch.bounds is not None)
        options: dict[str, object] = {} if self._apart else {"position_ids": batch.positions}
        if self._hybrid:
            options |= self._hybrid.options_for(batch)
        if self._flex_tiles and self.core.config._attn_implementation == "flex_attention":
            options["kernel_options"] = dict(self._flex_tiles)
        is_eager = self._regroups and self._compiled  # Each pass has a shape of its own.
        with attention.documents_known(packed), torch.compiler.set_stance("force_eager") if is_eager else nullcontext():
            try:
                return self.core(input_ids=batch.inputs, use_cache=False, return_dict=True, **options)
            except ValueError as error:  # That is how a model refuses its input.
                raise self._cannot_run(error) from None

    def _balance(self, batch: Batch, output: Any) -> torch.Tensor | None:
        if self._routers:
            assert self.balancer
            return self.balancer.loss(batch, self._routers.take_tallies(batch))
        own = getattr(output, "aux_loss", None)
        return None if own is None else own * self._balance_loss * (batch.targets >= 0).sum()

    def own_head(self) -> nn.Module | None:
        head = self.core.get_output_embeddings()
        places = Counter(id(parameter) for _, parameter in self.core.named_parameters(remove_duplicate=False))
        return head if all(places[id(parameter)] == 1 for parameter in head.parameters()) else None

    def head(self) -> Head:
        if self._own_logits:
            return Head(None, self._architecture.vocab_size, self._tp)
        linear = self.core.get_output_embeddings()
        bias = getattr(linear, "bias", None)
        if bias is not None and self._scale != 1:
            bias = bias * self._scale
        return Head(linear.weight, self._architecture.vocab_size, self._tp, bias, self._softcap)

    def features(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor | None]:
        output = self._run(batch)
        self._output = output  # For `ready`. Kept in training, it would hold on to the activations.
        hidden = (output.logits if self._own_logits else self._hidden.pop())[:, -batch.inputs.shape[1] :].flatten(0, 1)
        auxiliary = None if self._continuation else self._balance(batch, output)
        if self.training:
            del self._output
        if self._own_logits:
            return hidden, auxiliary
        if self._scale != 1:
            hidden = hidden * self._scale
        return self._tp.share(hidden), auxiliary

    def _tried(self, batch: Batch) -> torch.Tensor:
        """The last hidden states, as [rows, length, dim] in fp32."""
        self.eval()
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                passes = each_row(batch) if self._takes_one_row else [batch]
                hidden = torch.cat([self(own, lambda hidden, head, targets: hidden.clone())[0] for own in passes])
            hidden = hidden.float().unflatten(0, batch.inputs.shape)
        except Exception as error:  # It is the model's own code.
            if is_out_of_memory(error) or isinstance(error, InputError):
                raise
            raise self._cannot_run(error) from None
        self.train()
        return hidden

    def _cannot_run(self, error: Exception) -> InputError:
        kind = self._architecture.config.model_type
        return InputError(f"transformers cannot run this {kind} model on text: {first_line(error)}")

    def _differ(self, one: torch.Tensor, other: torch.Tensor) -> bool:
        """By more than rounding. In 16 bits that may send a token to other experts, and then nothing can be told."""
        if self._dtype != torch.float32 and self._architecture.experts:
            return False
        leeway = 1e-4 if self._dtype == torch.float32 else 0.1
        return bool((one - other).norm() > leeway * one.norm())

    def ready(self, device: torch.device) -> None:
        """Finds out, by trying, whether positions keep documents apart, and whether Head is the whole story."""
        # The second row has another first half than the first, and the third another last token.
        inputs = torch.tensor([[1, 2, 3, 4], [5, 6, 3, 4], [1, 2, 3, 7]], device=device) % self._architecture.vocab_size
        whole = Batch(inputs, inputs, positions=torch.tensor([[0, 1, 2, 3]] * 3, device=device), bounds=None)
        halves = Batch(inputs, inputs, positions=whole.positions % 2, bounds=torch.arange(0, 13, 2))
        self._apart = True
        own = self._tried(whole)
        if self._differ(own[0, :3], own[2, :3]):
            raise InputError(
                f"in this {self._architecture.config.model_type} model a token sees those that follow it, so it cannot "
                "learn to predict them. Name a causal model."
            )
        self._apart = False
        counts_otherwise = self._differ(own, self._tried(whole))  # RoBERTa's positions do not begin at 0.
        first, second, _ = self._tried(halves)
        self._apart = counts_otherwise or not torch.allclose(first[2:], second[2:], rtol=1e-4, atol=1e-6)
        if self._apart:
            log.info("Positions do not keep this model's documents apart, so each gets its own sequence.")
        if self._regroups and self._compiled:
            log.warning("Those sequences differ in shape from pass to pass, so the model's blocks are not compiled.")
        if self._architecture.experts and not self._routers:
            has_own_loss = getattr(self._output, "aux_loss", None) is not None
            balanced = "its own loss balances them, in each micro-batch" if has_own_loss else "nothing balances them"
            log.warning("Skerry cannot find this model's routers, so their load is not logged, and %s.", balanced)
        self._check_head()
        if self._config.compute.attention in ("auto", "varlen"):
            self._skip_masked_blocks()
        if self._config.objective.shares_prompts:
            self.shares_prompts = self._keeps_answers_apart(device)

    def _keeps_answers_apart(self, device: torch.device) -> bool:
        """Whether tokens meet in the native kernels alone. Then no answer sees another to its prompt."""
        if not self._kernel_for or self._hybrid or self._rope.goes_by_length:
            return False
        # A prompt and two answers, of two tokens each. The rows differ in their chosen answers.
        inputs = torch.tensor([[1, 2, 3, 4, 5, 6], [1, 2, 7, 8, 5, 6]], device=device) % self._architecture.vocab_size
        sources = torch.tensor([[0, 1, 2, 3, 0, 0], [0, 1, 4, 5, 0, 0]], device=device)
        sources = torch.cat([sources, sources + 6])
        places = torch.tensor([0, 1, 2, 3, 8, 9, 12, 13, 14, 15, 20, 21], device=device)
        apart = Batch(inputs.take(sources), sources, torch.arange(6, device=device).expand(4, -1), bounds=None)
        shared = Shared(4, apart, sources.flatten(), places)
        kernel_for = self._kernel_for
        self._kernel_for = lambda window: SharedPrompts(Math(6, masked=False, window=window))
        first, second = self._tried(Batch(inputs, inputs, apart.positions.take(places).view(2, 6), None, shared=shared))
        self._kernel_for = kernel_for
        return torch.allclose(first[4:], second[4:], rtol=1e-4, atol=1e-6)

    def _skip_masked_blocks(self) -> None:
        """Takes the native kernels, or else the FlexAttention of transformers, where the model allows either."""
        config = self._config
        device = self._world.device
        text = self._architecture.text
        width = None if self._apart else attention.head_width(self._architecture)
        if width is not None:
            self._kernel_for = cache(
                lambda window: choose_attention(config, width, window, device, self._dtype, self._compiled)
            )
            self._kernel_for(None)  # A setting that cannot work is refused now.
            self.core.set_attn_implementation(attention.NAME)
            return
        if config.compute.attention == "varlen":
            raise InputError("compute.attention = 'varlen' cannot compute this model's attention. Use auto.")
        if self._apart or not self.core._supports_flex_attn or config.compute.records_graphs:
            return
        head_dim = self._architecture.attention_width // self._architecture.heads
        fits = head_dim == kernel_width(head_dim) and flash.works(device, self._dtype, head_dim)
        may_compile = fits and config.compute.compile is not False and missing_tool(device) is None
        if may_compile and not getattr(text, "attention_dropout", 0):
            self.core.set_attn_implementation("flex_attention")

    def _check_head(self) -> None:
        head = Head(weight=None, vocab_size=self._architecture.vocab_size, tp=self._tp, softcap=self._softcap)
        expected = head.logits(self._ramp * self._scale)
        logits = self._output.logits.float()
        is_linear = type(self.core.get_output_embeddings()).forward is nn.Linear.forward  # The tap hides any other.
        if is_linear and logits.shape == expected.shape and torch.allclose(logits, expected, rtol=1e-4):
            return
        if self._tp.size > 1 or self._config.compute.loss not in ("auto", "plain"):
            raise InputError(
                "this model changes its logits in a way that only its own head reproduces. "
                "Use compute.loss = 'plain' and parallel.tp = 1."
            )
        log.info("This model changes its logits in a way of its own, so it gets the plain loss.")
        self._own_logits = True
        linear = self.core.get_output_embeddings()
        del linear.forward
        if (tokens := self.token_rows) and tokens.head is not None:
            linear.register_forward_hook(
                lambda _, inputs, logits: tokens.of_head(self._tp, head.vocab_size).added_to(logits, inputs[0])
            )
