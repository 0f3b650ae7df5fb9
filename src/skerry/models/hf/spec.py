"""The spec of any causal model that `transformers` has."""

import copy
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from skerry.config import Config
from skerry.errors import InputError
from skerry.models.hf import naming
from skerry.models.hf.architecture import STYLES, Architecture, parsed_config
from skerry.models.hf.network import TransformersNetwork
from skerry.models.hub import HfConfig, Source
from skerry.models.network import Network, seed_of
from skerry.models.published import Group
from skerry.models.spec import Description, Linear, ModelSpec
from skerry.parallel.mesh import Box, Shape
from skerry.parallel.parts import Part
from skerry.parallel.world import World

_VOCABULARY_KEYS = ("vocab_size", "text_config")
_ROUTERS = (".router", ".gate")
"""Some of these subclass a linear layer and return more than its product."""


def with_vocabulary(settings: HfConfig, rows: int) -> HfConfig:
    """A multimodal model keeps the size in its text model's config, and some at the top too."""
    changed = dict(settings)
    if "text_config" in settings:
        changed["text_config"] = settings["text_config"] | {"vocab_size": rows}
    if "vocab_size" in settings or "text_config" not in settings:
        changed["vocab_size"] = rows
    return changed


def _is_plain(layer: Any, linear: Linear) -> bool:
    """A subclass may use its weight in another way, as DeepSeek's grouped layers do."""
    if type(layer) is torch.nn.Linear:
        return True
    try:
        return bool(layer(torch.empty(1, linear.inputs, device="meta")).shape == (1, linear.outputs))
    except Exception:  # It is the model's own code.
        return False


class TransformersSpec(ModelSpec):
    def __init__(self, settings: HfConfig, source: Source | None, pretrained: bool, trust: bool) -> None:
        architecture = Architecture(settings, source, trust)
        self._architecture = architecture
        self.weights = source if pretrained else None
        self._code_from = source if architecture.own_code else None
        self.vocab_size = architecture.vocab_size
        self.dim = architecture.dim
        self.layers = architecture.layers
        self.attention_width = architecture.attention_width
        self.embedding = architecture.embedding
        self.head = architecture.head
        self.context = architecture.context
        self.experts = architecture.experts
        self.experts_per_token = architecture.experts_per_token
        self.balance_loss = architecture.balance_loss

    def shapes(self) -> dict[str, Shape]:
        return self._architecture.shapes

    def layer_of(self, name: str) -> int | None:
        inside = name.removeprefix(self._architecture.blocks + ".")
        return int(inside.partition(".")[0]) if inside != name else None

    def tp_dim(self, name: str) -> int | None:
        return self._architecture.tp_dim(name)

    def is_of_experts(self, name: str) -> bool:
        return self._architecture.is_of_experts(name)

    def tp_partial(self, name: str) -> bool:
        module, _, _ = name.rpartition(".")
        return self._architecture.style(module) == "replicated_with_grad_allreduce"

    def tp_must_divide(self, seq_len: int) -> dict[str, int]:
        plan = self._architecture.plan
        unknown = sorted(set(plan.values()) - STYLES.keys())
        if unknown or not plan:
            why = f"a plan with {unknown[0]}, which Skerry lacks" if unknown else "no tensor-parallel plan"
            raise InputError(f"{self._architecture.config.model_type} publishes {why}. Set parallel.tp = 1.")
        sizes = {"the model's key and value heads": self._architecture.kv_heads}
        for name, shape in self.shapes().items():
            dim = self.tp_dim(name)
            # Outside the blocks lies only the vocabulary, which may be cut unevenly.
            if self.layer_of(name) is not None and dim is not None:
                sizes[f"the width of {name}"] = shape[dim]
        return sizes

    def check(self, config: Config) -> None:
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
        if self._architecture.config.model_type == "phi3" and ".qkv_proj." in name:
            q = self.attention_width
            kv = (shape[0] - q) // 2
            return [whole.narrow(0, 0, q), whole.narrow(0, q, kv), whole.narrow(0, q + kv, kv)]
        return boxes

    def describe(self) -> Description:
        # Through JSON and back, so that it equals what a checkpoint gives.
        description = {"kind": "transformers", **json.loads(json.dumps(self._architecture.settings))}
        if self._code_from:
            description["code_from"] = self._code_from.name
        return description

    def hf_config(self) -> HfConfig:
        settings = copy.deepcopy(self._architecture.settings)
        if self._code_from:  # "REPOSITORY--module.Class" says where the code is.
            repository = self._code_from.name
            places = settings["auto_map"].items()
            settings["auto_map"] = {
                auto: place if "--" in place else f"{repository}--{place}" for auto, place in places
            }
        return settings

    def export_config(self, published: HfConfig | None, is_whole: bool) -> HfConfig:
        model = self._architecture.model
        if model.config.model_type != self._architecture.config.model_type and not is_whole:
            # transformers builds only the text model of this one, so that is all there is to export.
            return json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
        if published is None or (self._code_from and not is_whole):
            return self.hf_config()
        has_grown = any(published.get(key) != self._architecture.settings.get(key) for key in _VOCABULARY_KEYS)
        settings = with_vocabulary(published, self.vocab_size) if has_grown else dict(published)
        if not is_whole:  # The base may have had another head.
            settings["architectures"] = [type(model).__name__]
        return settings

    def linears(self) -> dict[str, Linear]:
        from transformers.pytorch_utils import Conv1D

        linears = {}
        for name, module in self._architecture.model.named_modules():
            if self.layer_of(name) is None or f"{name}.weight" not in self.shapes():
                continue
            if isinstance(module, Conv1D):
                linears[name] = Linear(inputs=module.nx, outputs=module.nf, is_transposed=True)
            elif isinstance(module, torch.nn.Linear) and not name.endswith(_ROUTERS):
                linears[name] = Linear(inputs=module.in_features, outputs=module.out_features)
        return linears

    def groups(self, keys: Collection[str]) -> list[Group]:
        return naming.groups(self._architecture.model, keys)

    def published_shapes(self, shapes: Mapping[str, Shape]) -> Mapping[str, Shape]:
        return naming.published_shapes(self._architecture.model, shapes)

    def accepts(self, settings: HfConfig) -> bool:
        try:
            type(self._architecture.config).from_dict(parsed_config(settings))
        except Exception:  # Each config checks its own values, in its own way.
            return False
        return True

    def ignores(self, key: str) -> bool:
        patterns = self._architecture.model._keys_to_ignore_on_load_unexpected or []
        return any(re.search(pattern, key) for pattern in patterns)

    def bypassed(self) -> set[str]:
        mixers = [name.removesuffix(".D") for name in self.shapes() if name.endswith(".D")]  # Only Mamba's have a D.
        model = self._architecture.model
        unusual = [name for name, linear in self.linears().items() if not _is_plain(model.get_submodule(name), linear)]
        return {*unusual, *(f"{mixer}.out_proj" for mixer in mixers)}

    def misread_by_peft(self, keys: Collection[str]) -> list[str]:
        return naming.renamed(self._architecture.declared_model() or self._architecture.model, keys)

    def declared_names(self) -> dict[str, str]:
        declared = self._architecture.declared_model()
        if declared is None:
            return super().declared_names()
        # Both classes load the same files, so their tensors are matched by the keys in those.
        shapes = {name: tuple(parameter.shape) for name, parameter in declared.named_parameters()}
        keys = naming.published_shapes(declared, shapes)
        own = {key: group.names for group in self.groups(keys) for key in group.keys}
        names = dict.fromkeys(shapes, "")
        for group in naming.groups(declared, keys):
            names.update(zip(group.names, own[group.keys[0]], strict=False))
        return names

    def stays_in_fp32(self, name: str) -> bool:
        modules = getattr(self._architecture.model, "_keep_in_fp32_modules_strict", None) or []
        return name not in self.shapes() or any(module in name for module in modules)

    def towers(self) -> list[str]:
        return self._architecture.towers

    def hf_model(self, settings: HfConfig) -> Any:
        # It is built from its own config, which knows where the model's code is.
        return self._architecture.instantiate()

    def network(self, config: Config, world: World, dtype: torch.dtype, compiled: bool) -> Network:
        return TransformersNetwork(self._architecture, config, world, dtype, compiled)

    def draw(self, parts: Mapping[str, Part], seed: int) -> None:
        for name, tensor in self._drawn(seed):
            if name in parts:
                parts[name].fill_from(tensor, Box.whole(parts[name].shape))

    def _drawn(self, seed: int) -> Iterator[tuple[str, torch.Tensor]]:
        """The model's own initial values, one block at a time."""
        model = self._architecture.instantiate()
        blocks = model.get_submodule(self._architecture.blocks)
        units = {f"{self._architecture.blocks}.{number}.": block for number, block in enumerate(blocks)}
        del blocks[:]  # What remains of the model is the last unit.
        units[""] = model
        for prefix, unit in units.items():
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
