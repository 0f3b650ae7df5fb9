"""The spec of any causal model that `transformers` has."""

from __future__ import annotations

import copy
import fnmatch
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from skerry.config import Config
from skerry.errors import InputError
from skerry.models.hf.network import STYLES, TransformersNetwork
from skerry.models.hub import Source
from skerry.models.network import Network, seed_of
from skerry.models.spec import ModelSpec
from skerry.parallel.mesh import Box, Shape
from skerry.parallel.parts import Part
from skerry.parallel.world import World

_NOT_THE_MODEL = ("transformers_version", "_name_or_path", "torch_dtype", "dtype", "use_cache")


class TransformersSpec(ModelSpec):
    def __init__(self, settings: dict[str, Any], source: Source | None, pretrained: bool, trust: bool) -> None:
        # A config's choice of "implementation" may name a Hub repository of kernels, whose code would be run.
        self._settings = {k: v for k, v in settings.items() if k not in _NOT_THE_MODEL and "implementation" not in k}
        self._source, self._pretrained, self._trust = source, pretrained, trust
        self.config = self._read_config()
        self._model = model = self.instantiate()
        self.text = text = self.config.get_text_config()
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        self.embedding = names[id(model.get_input_embeddings().weight)]
        self.head = names[id(model.get_output_embeddings().weight)]
        self._head_bias = names.get(id(getattr(model.get_output_embeddings(), "bias", None)))
        self.vocab_size, self.dim = self._shapes[self.head]
        lists = {name: m for name, m in model.named_modules() if isinstance(m, nn.ModuleList)}
        self.blocks = max(lists, key=lambda name: sum(p.numel() for p in lists[name].parameters()))
        self.layers = len(lists[self.blocks])
        heads = getattr(text, "num_attention_heads", 0) or 0
        self.attention_width = heads and heads * (getattr(text, "head_dim", None) or self.dim // heads)
        plan = getattr(text, "base_model_tp_plan", None) or {}
        self._plan = {f"{model.base_model_prefix}.{pattern}": style for pattern, style in plan.items()}

    def _read_config(self) -> Any:
        from transformers import CONFIG_MAPPING, AutoConfig

        kind = self._settings["model_type"]
        self._own_code = "auto_map" in self._settings and (self._trust or kind not in CONFIG_MAPPING)
        if "quantization_config" in self._settings:
            raise InputError("this model's weights are quantised, and cannot be trained. Use the original.")
        if self._own_code and not self._trust:
            raise InputError(
                f"this {kind} model comes with Python code of its own, which Skerry runs only when told to. "
                "If you trust it, set --model.trust_remote_code true."
            )
        if self._own_code and self._source:
            return AutoConfig.from_pretrained(self._source.name, revision=self._source.revision, trust_remote_code=True)
        if kind not in CONFIG_MAPPING:
            raise InputError(f"transformers has no model type {kind!r}. Upgrade transformers.")
        return CONFIG_MAPPING[kind].from_dict(copy.deepcopy(self._settings))

    def instantiate(self, **options: Any) -> Any:
        """The model with its parameters on the meta device, and its buffers, such as RoPE's, real."""
        from transformers import AutoModelForCausalLM

        def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
            return None if parameter.is_meta else nn.Parameter(parameter.to("meta"))

        with nn.modules.module.register_module_parameter_registration_hook(to_meta):
            try:
                return AutoModelForCausalLM.from_config(
                    copy.deepcopy(self.config), dtype=torch.float32, trust_remote_code=self._trust, **options
                )
            except ValueError as error:
                reason = str(error).splitlines()[0]
                raise InputError(f"transformers cannot build this as a causal model: {reason}") from None

    def shapes(self) -> dict[str, Shape]:
        return self._shapes

    def layer_of(self, name: str) -> int | None:
        inside = name.removeprefix(self.blocks + ".")
        return int(inside.partition(".")[0]) if inside != name else None

    def style(self, module: str) -> str | None:
        """How the model's published plan splits a module."""
        return next((s for pattern, s in self._plan.items() if fnmatch.fnmatchcase(module, pattern)), None)

    def tp_dim(self, name: str) -> int | None:
        if name in (self.embedding, self.head, self._head_bias):
            return 0
        module, _, kind = name.rpartition(".")
        dim = STYLES.get(self.style(module) or "")
        return None if kind == "bias" and dim == 1 else dim

    def tp_partial(self, name: str) -> bool:
        return self.style(name.rpartition(".")[0]) == "replicated_with_grad_allreduce"

    def tp_must_divide(self, seq_len: int) -> dict[str, int]:
        unknown = sorted(set(self._plan.values()) - STYLES.keys())
        if unknown or not self._plan:
            why = f"a plan with {unknown[0]}, which Skerry lacks" if unknown else "no tensor-parallel plan"
            raise InputError(f"{self.config.model_type} publishes {why}. Set parallel.tp = 1.")
        heads = getattr(self.text, "num_key_value_heads", None) or self.text.num_attention_heads
        hidden = (name for name in self._shapes if self.layer_of(name) is not None)
        cut = {name: self._shapes[name][dim] for name in hidden if (dim := self.tp_dim(name)) is not None}
        return {"the model's key and value heads": heads} | {f"the width of {k}": v for k, v in cut.items()}

    def check(self, config: Config) -> None:
        super().check(config)
        learned = any(name.endswith(("wpe.weight", "embed_positions.weight")) for name in self._shapes)
        if learned and config.data.seq_len > (most := self.text.max_position_embeddings):
            raise InputError(f"data.seq_len = {config.data.seq_len} is past the model's {most} positions. Lower it.")
        if config.compute.attention == "varlen":
            raise InputError("compute.attention = 'varlen' is for the native model. Use auto, sdpa or flex.")

    def matrices(self, name: str, shape: Shape) -> list[Box]:
        boxes = super().matrices(name, shape)
        if not boxes:
            return []
        if ".c_attn." in name and shape[1] == 3 * shape[0]:
            return [boxes[0].chunk(1, index, 3) for index in range(3)]
        if name.endswith("gate_up_proj.weight"):
            return [boxes[0].chunk(0, index, 2) for index in range(2)]
        if self.config.model_type == "phi3" and ".qkv_proj." in name:
            q, kv = self.attention_width, (shape[0] - self.attention_width) // 2
            return [boxes[0].narrow(0, start, rows) for start, rows in ((0, q), (q, kv), (q + kv, kv))]
        return boxes

    def describe(self) -> dict[str, Any]:
        code = {"code_from": self._source.name} if self._own_code and self._source else {}
        return {"kind": "transformers", **json.loads(json.dumps(self._settings)), **code}

    def hf_config(self) -> dict[str, Any]:
        settings = copy.deepcopy(self._settings)
        if self._own_code and self._source:  # "REPOSITORY--module.Class" says where the code is.
            places = settings["auto_map"].items()
            settings["auto_map"] = {k: v if "--" in v else f"{self._source.name}--{v}" for k, v in places}
        return settings

    def network(self, config: Config, world: World, dtype: torch.dtype, compiled: bool) -> Network:
        return TransformersNetwork(self, config, world, dtype)

    def initialise(self, parts: Mapping[str, Part], seed: int) -> None:
        if self._pretrained and self._source:
            return self._source.stream_or_load(parts, self._model.base_model_prefix + ".", self._trust)
        for name, tensor in self._drawn(seed):
            parts[name].fill_from(tensor, Box.whole(parts[name].shape))

    def _drawn(self, seed: int) -> Iterator[tuple[str, torch.Tensor]]:
        """The model's own initial values, one block at a time."""
        model = self.instantiate()
        blocks = model.get_submodule(self.blocks)
        units = [(f"{self.blocks}.{n}.", block) for n, block in enumerate(blocks)]
        del blocks[:]
        for prefix, unit in [*units, ("", model)]:
            unit.to_empty(device="cpu")
            with torch.random.fork_rng([]), torch.no_grad():
                torch.default_generator.manual_seed(seed_of(seed, prefix))
                for parameter in unit.parameters():
                    parameter.normal_(std=0.02) if parameter.dim() > 1 else parameter.zero_()
                unit.apply(model._init_weights)
            for name, parameter in unit.named_parameters():
                if prefix + name in self._shapes:
                    yield prefix + name, parameter.detach()
            unit.to_empty(device="meta")
