"""The native decoder: an embedding, the blocks, and a norm before the head."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from skerry.batch import Batch
from skerry.config import Config
from skerry.models.attention import Cached, choose_attention
from skerry.models.balancing import Balancer, members_of, weight_for
from skerry.models.head import Head
from skerry.models.native.block import Block
from skerry.models.native.linear import Linear, Projector, projector_for
from skerry.models.native.rope import Rope
from skerry.models.native.shape import DecoderShape
from skerry.models.network import Network, embedded_on_host, with_exact_gradient
from skerry.parallel.peers import Peers
from skerry.parallel.world import World


class DecoderNetwork(Network):
    shares_prompts = True

    def __init__(self, shape: DecoderShape, config: Config, world: World, dtype: torch.dtype, compiled: bool) -> None:
        super().__init__()
        self._shape = shape
        self._dtype = dtype
        self.tp = world.tp
        self.cp = world.cp
        self.attention = choose_attention(config, shape.head_dim, shape.window, world.device, dtype, compiled)
        self.rope = Rope(shape, world.device)
        if shape.experts:
            self.balancer = Balancer(weight_for(config, shape.balance_loss))
        self.project = projector_for(config, world.device)
        rows = world.tp.span(shape.vocab_size).length
        with torch.device("meta"):
            body = {
                "embed_tokens": Linear(shape.dim, rows),
                "layers": nn.ModuleList(Block(shape, world, self.attention, self.project) for _ in range(shape.layers)),
                "norm": nn.RMSNorm(shape.dim, shape.norm_eps),
            }
            head = {} if shape.tie_embeddings else {"lm_head": Linear(shape.dim, rows)}
        self.core: Any = nn.ModuleDict({"model": nn.ModuleDict(body), **head})

    def blocks(self) -> list[nn.Module]:
        return list(self.core.model.layers)

    def experts(self) -> list[nn.Module]:
        return [block.mlp.experts for block in self.core.model.layers] if self._shape.experts else []

    @contextmanager
    def continuing(self) -> Iterator[None]:
        usual = (self.attention, self.cp, self.project)
        modules = (self, *self.core.model.layers)
        for module in modules:  # For a few tokens, joining weights would take longer than multiplying by them.
            module.attention, module.cp, module.project = Cached(self._shape.window), Peers(), Projector()
        try:
            yield
        finally:
            for module in modules:
                module.attention, module.cp, module.project = usual

    def keep_rows(self, rows: torch.Tensor) -> None:
        for block in self.core.model.layers:
            block.attention.keep_rows(rows)

    def own_head(self) -> Any:
        return None if self._shape.tie_embeddings else self.core.lm_head

    def head(self) -> Head:
        holder = self.own_head() or self.core.model.embed_tokens
        return Head(holder.weight, self._shape.vocab_size, self.tp)

    def features(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor | None]:
        body = self.core.model
        vocab_size = self._shape.vocab_size
        tp = self.tp
        ids = self.cp.own_tokens(batch.inputs.flatten())
        table = body.embed_tokens.weight
        if self.embeds_on_host:
            x = embedded_on_host(table, batch.inputs, batch)
        elif tp.size == 1:
            x = with_exact_gradient(F.embedding(ids, table), ids, vocab_size)
        else:
            rows, mine = tp.local_ids(ids, vocab_size)
            x = tp.scatter_tokens(with_exact_gradient(F.embedding(rows, table), rows, vocab_size) * mine[:, None])
        if self.token_rows and self.token_rows.embedding is not None:
            x = x + self.token_rows.embedded(tp.own_tokens(ids), tp.share(body.embed_tokens.token_rows.weight))
        turns = self.rope.turns(self.cp.own_tokens(batch.positions.flatten()))
        documents = self.attention.documents(batch)
        members = members_of(batch, [self.cp, tp]) if self.balancer else None
        tallies = []
        for block in body.layers:
            x, tally = block(x, turns, documents, members)
            tallies.append(tally)
        balance = self.balancer.loss(batch, tallies, [self.cp, tp]) if self.balancer else None
        return tp.gather_tokens(body.norm(x)), balance
