"""The spec of any causal model that `transformers` has."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from skerry.config import Config
from skerry.errors import InputError
from skerry.models.hf.architecture import STYLES, Architecture
from skerry.models.hf.experts import stacks_in
from skerry.models.hf.files import TransformersFiles
from skerry.models.hf.network import TransformersNetwork
from skerry.models.hub import HfConfig, ModelSource
from skerry.models.network import Network, seed_of
from skerry.models.sharding import Sharding, check_tp_divides
from skerry.models.spec import Description, LinearShape, ModelSpec
from skerry.parallel.mesh import Box, Shape
from skerry.parallel.parts import Part
from skerry.parallel.world import World

_ROUTERS = (".router", ".gate")
"""Some of these subclass a linear layer and return more than its product."""


def _is_plain(layer: Any, linear: LinearShape) -> bool:
    """A subclass may use its weight in another way, as DeepSeek's grouped layers do."""
    if type(layer) is torch.nn.Linear:
        return True
    try:
        return bool(layer(torch.empty(1, linear.inputs, device="meta")).shape == (1, linear.outputs))
    except Exception:  # It is the model's own code.
        return False


class TransformersSpec(Architecture, ModelSpec):
    def __init__(self, settings: HfConfig, source: ModelSource | None, pretrained: bool, trust: bool) -> None:
        super().__init__(settings, source, trust)
        self.weights = source if pretrained else None
        self.files = TransformersFiles(self, self._shapes, self.by_token, self.weights)
        self.sharding = Sharding()
        for name in self._shapes:
            self.sharding.tp_dims[name] = self.tp_dim(name)
            if self.style(name.rpartition(".")[0]) == "replicated_with_grad_allreduce":
                self.sharding.partial.add(name)

    def _check_tp(self, tp: int) -> None:
        unknown = sorted(set(self.plan.values()) - STYLES.keys())
        if unknown or not self.plan:
            why = f"a plan with {unknown[0]}, which Skerry lacks" if unknown else "no tensor-parallel plan"
            raise InputError(f"{self.config.model_type} publishes {why}. Set parallel.tp = 1.")
        sizes = {"the model's key and value heads": self.kv_heads}
        for name, dim in self.sharding.tp_dims.items():
            # Outside the blocks lies only the vocabulary, which may be cut unevenly.
            if self.layer_of(name) is not None and dim is not None:
                sizes[f"the width of {name}"] = self._shapes[name][dim]
        check_tp_divides(tp, sizes)

    def check(self, config: Config) -> None:
        if config.parallel.tp > 1:
            self._check_tp(config.parallel.tp)
        super().check(config)
        seq_len = config.data.seq_len
        learns_positions = any(name.endswith(("wpe.weight", "embed_positions.weight")) for name in self.shapes())
        may_follow = self.is_fine_tuned(config) and "seq_len" not in config.data.model_fields_set
        if learns_positions and self.context and seq_len > self.context and not may_follow:
            raise InputError(f"data.seq_len = {seq_len} is past the model's {self.context} positions. Lower it.")
        for axis in ("cp", "ep"):
            if getattr(config.parallel, axis) > 1:
                raise InputError(
                    f"parallel.{axis} is for the native model, and this one trains through transformers. Remove it."
                )

    def matrices(self, name: str, shape: Shape) -> list[Box]:
        """Some models store several projections in one tensor. Each is a matrix of its own."""
        boxes = super().matrices(name, shape)
        if not boxes:
            return []
        whole = boxes[0]
        if ".c_attn." in name and shape[1] == 3 * shape[0]:
            return [whole.chunk(1, index, 3) for index in range(3)]
        if name.endswith("gate_up_proj.weight"):
            return [whole.chunk(0, index, 2) for index in range(2)]
        if self.config.model_type == "phi3" and ".qkv_proj." in name:
            q = self.attention_width
            kv = (shape[0] - q) // 2
            return [whole.narrow(0, 0, q), whole.narrow(0, q, kv), whole.narrow(0, q + kv, kv)]
        return boxes

    def describe(self) -> Description:
        # Through JSON and back, so that it equals what a checkpoint gives.
        description = {"kind": "transformers", **json.loads(json.dumps(self.settings))}
        if self.code_from:
            description["code_from"] = self.code_from.name
        return description

    def linears(self) -> dict[str, LinearShape]:
        from transformers.pytorch_utils import Conv1D

        linears = {}
        for name, module in self.model.named_modules():
            if self.layer_of(name) is None or f"{name}.weight" not in self.shapes():
                continue
            if isinstance(module, Conv1D):
                linears[name] = LinearShape(inputs=module.nx, outputs=module.nf, is_transposed=True)
            elif isinstance(module, torch.nn.Linear) and not name.endswith(_ROUTERS):
                linears[name] = LinearShape(inputs=module.in_features, outputs=module.out_features)
        return linears

    def stacks(self) -> dict[str, LinearShape]:
        return {name: stack for name, stack in stacks_in(self.model).items() if self.layer_of(name) is not None}

    def quantizable(self) -> dict[str, LinearShape]:
        from transformers.pytorch_utils import Conv1D

        def is_plain(name: str) -> bool:
            is_router = any(f"{router}." in name for router in _ROUTERS)  # Rounding would send tokens elsewhere.
            return type(self.model.get_submodule(name)) in (torch.nn.Linear, Conv1D) and not is_router

        return {name: linear for name, linear in self.linears().items() if is_plain(name)} | self.stacks()

    def bypassed(self) -> set[str]:
        mixers = [name.removesuffix(".D") for name in self.shapes() if name.endswith(".D")]  # Only Mamba's have a D.
        model = self.model
        unusual = [name for name, linear in self.linears().items() if not _is_plain(model.get_submodule(name), linear)]
        return {*unusual, *(f"{mixer}.out_proj" for mixer in mixers)}

    def network(self, config: Config, world: World, dtype: torch.dtype, compiled: bool) -> Network:
        return TransformersNetwork(self, config, world, dtype, compiled)

    def draw(self, parts: Mapping[str, Part], seed: int) -> None:
        for name, tensor in self._drawn(seed, parts):
            if name in parts:
                parts[name].fill_from(tensor, Box.whole(parts[name].shape))

    def _drawn(self, seed: int, wanted: Collection[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """The model's own initial values, one block at a time, for the blocks that have a `wanted` tensor."""
        model = self.instantiate()
        blocks = model.get_submodule(self.blocks)
        units = {f"{self.blocks}.{number}.": block for number, block in enumerate(blocks)}
        del blocks[:]  # What remains of the model is the last unit.
        units[""] = model
        for prefix, unit in units.items():
            if not any(prefix + name in wanted for name, _ in unit.named_parameters()):
                continue
            unit.to_empty(device="cpu")
            with torch.random.fork_rng([]), torch.no_grad():
                torch.default_generator.manual_seed(seed_of(seed, prefix))
                # These values stay in any parameter that the model's own initialiser passes over.
                for parameter in unit.parameters():
                    if parameter.dim() > 1:
                        parameter.normal_(std=0.02)
                    else:
                        parameter.zero_()
                unit.apply(model._init_weights)
            for name, parameter in unit.named_parameters():
                if prefix + name in self.shapes():
                    yield prefix + name, parameter.detach()
            unit.to_empty(device="meta")
