"""What `transformers` builds from a `config.json`: its tensors, its blocks and its tensor-parallel plan."""

import copy
import fnmatch
import json
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from skerry.errors import InputError, first_line
from skerry.models.hub import HfConfig, ModelSource
from skerry.parallel.mesh import Shape

# The styles of transformers' published plans, and the dimension of the weight that each one cuts.
STYLES = {
    "colwise": 0,
    "colwise_gather_output": 0,
    "colwise_rep": 0,
    "rowwise": 1,
    "rowwise_split_input": 1,
    "rowwise_rep": 1,
    "replicated_with_grad_allreduce": None,
}
# What configs call these.
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
_OTHER_SENSES = re.compile(r"\b(vision_(config|model|tower)|audio_(config|embed)|image_(encoder|embed)|visual_\w+)\b")
_NOT_THE_MODEL = ("transformers_version", "_name_or_path", "torch_dtype", "dtype", "use_cache")


def _with_floats(table: HfConfig) -> Any:
    """JSON has no infinity, so transformers saves one as {"__float__": "Infinity"}."""
    return float(table["__float__"]) if table.keys() == {"__float__"} else table


def parsed_config(settings: HfConfig) -> HfConfig:
    """A copy that a config class may change."""
    return json.loads(json.dumps(settings), object_hook=_with_floats)


def _largest(config: Any, key: str) -> Any:
    """A setting that may differ from block to block, as the width of Gemma 4's heads does."""
    by_layer = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    values = [getattr(own, key, None) for own in by_layer]
    return max((value for value in values if isinstance(value, int | float)), default=None)


def _first_of(config: Any, keys: tuple[str, ...]) -> Any:
    """The first that is a number. DBRX keeps them in a config of its feed-forward layers."""
    values = (_largest(getattr(config, "ffn_config", config), key) for key in keys)
    return next((value for value in values if value is not None), None)


def _ends_of(model: Any) -> list[Any]:
    """Its embedding and its head."""
    try:
        return [model.get_input_embeddings(), model.get_output_embeddings()]
    except NotImplementedError:
        return [None]


def _towers(model: Any) -> list[str]:
    """The largest modules of a multimodal model that hold no weight of its text decoder or its head."""
    text = [model.get_decoder(), *_ends_of(model)]
    # Some decoders hold their towers themselves.
    used = {id(own) for module in text for name, own in module.named_parameters() if not _OTHER_SENSES.search(name)}
    towers: list[str] = []
    for name, module in model.named_modules():
        own = set(map(id, module.parameters()))
        if own and not own & used and not name.startswith(tuple(f"{tower}." for tower in towers)):
            towers.append(name)
    return towers


def auto_class_of(config: Any) -> Any:
    """A model that also sees images takes text through its whole class, if it has no causal one."""
    import transformers as tf

    if type(config) in tf.MODEL_FOR_CAUSAL_LM_MAPPING or type(config) not in tf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return tf.AutoModelForCausalLM
    if config.is_encoder_decoder:
        raise InputError(f"a {config.model_type} model has an encoder and a decoder. Name a causal model.")
    return tf.AutoModelForImageTextToText


class Architecture:
    """Learns all this from a copy of the model on the meta device. The spec and the network both build on it."""

    def __init__(self, settings: HfConfig, source: ModelSource | None, trust: bool) -> None:
        from transformers import CONFIG_MAPPING

        # A config's choice of "implementation" may name a Hub repository of kernels, whose code would be run.
        self.settings = {
            key: value for key, value in settings.items() if key not in _NOT_THE_MODEL and "implementation" not in key
        }
        self.trust = trust
        built_in = self.settings["model_type"] in CONFIG_MAPPING
        self.own_code = "auto_map" in self.settings and (trust or not built_in)
        self.code_from = source if self.own_code else None
        self.config = self._read_config()
        self.model = model = self.instantiate()
        self.text = self.config.get_text_config()

        if not all(hasattr(own, "weight") for own in _ends_of(model)):
            raise InputError(
                f"a {self.config.model_type} model does not predict tokens from tokens. Name a causal model."
            )
        self._shapes: dict[str, Shape] = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        self.embedding: str = names[id(model.get_input_embeddings().weight)]
        self.head: str = names[id(model.get_output_embeddings().weight)]
        self._head_bias = names.get(id(getattr(model.get_output_embeddings(), "bias", None)))
        self.vocab_size, self.dim = self._shapes[self.head]

        has_other_senses = any(map(_OTHER_SENSES.search, self.config.sub_configs))
        self.towers: Sequence[str] = _towers(model) if self.text is not self.config or has_other_senses else []

        # Each model has its own name for its blocks. They are the list with the most weights.
        lists = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, nn.ModuleList) and not name.startswith(tuple(f"{tower}." for tower in self.towers))
        }
        self.blocks: str = max(lists, key=lambda name: sum(weight.numel() for weight in lists[name].parameters()))
        self.layers = len(lists[self.blocks])

        self.attention_width = 0
        self.heads: int = _largest(self.text, "num_attention_heads") or 0
        self.kv_heads: int = _largest(self.text, "num_key_value_heads") or self.heads
        if self.heads:
            self.attention_width = self.heads * (_largest(self.text, "head_dim") or self.dim // self.heads)

        positions = getattr(self.text, "max_position_embeddings", None)
        self.context: int | None = positions if isinstance(positions, int) and positions > 0 else None

        self.experts = _first_of(self.text, _EXPERTS) or 0
        self.experts_per_token = _first_of(self.text, _EXPERTS_PER_TOKEN) or 0
        self.balance_loss = _first_of(self.text, ("router_aux_loss_coef", "aux_loss_alpha", "moe_loss_weight"))
        if self.experts < 2 or not self.experts_per_token or not any(map(self.is_of_experts, self._shapes)):
            self.experts = self.experts_per_token = 0

        plan = getattr(self.text, "base_model_tp_plan", None) or {}
        self.plan: dict[str, str] = {f"{model.base_model_prefix}.{pattern}": style for pattern, style in plan.items()}

    def _read_config(self) -> Any:
        from transformers import CONFIG_MAPPING, AutoConfig

        kind = self.settings["model_type"]
        if self.own_code and not self.trust:
            raise InputError(
                f"this {kind} model comes with Python code of its own, which Skerry runs only when told to. "
                "If you trust it, set --model.trust_remote_code true."
            )
        if source := self.code_from:
            config = AutoConfig.from_pretrained(source.name, revision=source.revision, trust_remote_code=True)
            vars(config).pop("quantization_config", None)
            config.update({key: self.settings[key] for key in self.settings.keys() & {"vocab_size"}})
            return config
        if kind not in CONFIG_MAPPING:
            raise InputError(f"transformers has no model type {kind!r}. Upgrade transformers.")
        try:
            return CONFIG_MAPPING[kind].from_dict(parsed_config(self.settings))
        except Exception as error:  # Each config checks its own values, in its own way.
            raise InputError(f"transformers refuses this model's config.json: {' '.join(str(error).split())}") from None

    def _built(self, auto_class: Any, **options: Any) -> Any:
        def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
            return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

        with nn.modules.module.register_module_parameter_registration_hook(to_meta):
            try:
                return auto_class.from_config(
                    copy.deepcopy(self.config), dtype=torch.float32, trust_remote_code=self.trust, **options
                )
            except Exception as error:  # A config that does not add up may fail anywhere in the model's code.
                raise InputError(f"transformers cannot build this as a causal model: {first_line(error)}") from None

    def instantiate(self, **options: Any) -> Any:
        """The model with its parameters on the meta device, and its buffers, such as RoPE's, real."""
        return self._built(auto_class_of(self.config), **options).requires_grad_()

    def declared_model(self) -> Any:
        """The whole of a multimodal model of which `instantiate` builds only the text model. None for any other."""
        import transformers as tf

        is_text_alone = self.model.config.model_type != self.config.model_type
        if is_text_alone and type(self.config) in tf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return self._built(tf.AutoModelForImageTextToText)
        return None

    def is_of_experts(self, name: str) -> bool:
        shape = self._shapes.get(name, ())
        return ".experts." in name or (len(shape) == 3 and shape[0] == self.experts and min(shape) > 1)

    def style(self, module: str) -> str | None:
        """How the model's published plan splits a module."""
        for pattern, style in self.plan.items():
            if fnmatch.fnmatchcase(module, pattern):
                return style
        return None

    def tp_dim(self, name: str) -> int | None:
        if name in (self.embedding, self.head, self._head_bias):
            return 0
        module, _, kind = name.rpartition(".")
        dim = STYLES.get(self.style(module) or "")
        if kind == "bias" and dim == 1:  # It is added after the ranks' products are summed.
            return None
        return dim
