"""Between the native decoder's shape and a `config.json`."""

from typing import cast

from skerry.models.hub import HfConfig
from skerry.models.native.kinds import KINDS, Kind
from skerry.models.native.shape import DecoderShape, ShapeFields

# The key of each field that all kinds have.
_KEYS = {
    "dim": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn_dim": "intermediate_size",
    "vocab_size": "vocab_size",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
_REQUIRED = {"dim", "layers", "heads", "ffn_dim", "vocab_size"}
_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "router_aux_loss_coef": 0.001}
# transformers takes either for the other.
_EXPERT_COUNTS = ("num_experts", "num_local_experts")
# Keys that, when set, ask for something which the native model lacks.
_UNSUPPORTED = (
    "attention_bias",
    "mlp_bias",
    "attention_dropout",
    "auto_map",
    "mlp_only_layers",
    "router_jitter_noise",
)
# The only values of some others that it has.
_ONLY = {"hidden_act": "silu", "decoder_sparse_step": 1, "is_causal": True}


def _windows(settings: HfConfig, kind: Kind, layers: int) -> set[int | None]:
    """Those that the blocks have."""
    window = settings.get("sliding_window")
    if kind.window == "never" or (kind.window != "always" and not settings.get("use_sliding_window")):
        return {None}
    if layer_types := settings.get("layer_types"):
        return {window if layer_type == "sliding_attention" else None for layer_type in layer_types}
    first = settings["max_window_layers"] if kind.window == "by layer" else 0
    return {window if layer >= first else None for layer in range(layers)}


def _rope(settings: HfConfig) -> HfConfig | None:
    """With `rope_type` and `rope_theta`. None if the native model lacks it."""
    # transformers 4 has `rope_scaling` beside `rope_theta`; 5 has both in `rope_parameters`.
    stated = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    rope = {"rope_theta": settings["rope_theta"]} | stated
    rope["rope_type"] = rope.pop("type", None) or rope.get("rope_type", "default")
    if rope["rope_type"] == "yarn":
        original = settings.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings")
        rope["original_max_position_embeddings"] = original or settings.get("max_position_embeddings")
        turned_share = rope.get("partial_rotary_factor") or settings.get("partial_rotary_factor") or 1
        return rope if rope.get("factor") and rope["original_max_position_embeddings"] and turned_share == 1 else None
    return rope if rope["rope_type"] in ("default", "linear", "llama3") else None


def fields_in(published: HfConfig) -> ShapeFields | None:
    """The shape in a `config.json`, or None if the native model would not compute the same function."""
    model_type = published["model_type"]
    if model_type not in KINDS:
        return None
    kind = KINDS[model_type]
    settings: HfConfig = {**_DEFAULTS, **kind.defaults, **published}
    experts = published.get("num_experts") or published.get("num_local_experts")
    settings |= dict.fromkeys(_EXPERT_COUNTS, experts)
    given = {own: settings[key] for own, key in {**_KEYS, **kind.keys}.items() if settings.get(key) is not None}
    rope = _rope(settings)
    if (
        rope is None
        or any(settings.get(key) for key in _UNSUPPORTED)
        or any(settings.get(key, value) != value for key, value in _ONLY.items())
        or not given.keys() >= _REQUIRED
        or (kind.experts and "experts" not in given)
    ):
        return None
    window, *other_windows = _windows(settings, kind, given["layers"])
    if other_windows:
        return None

    fields = cast(ShapeFields, {"kv_heads": given["heads"]} | given)
    # Without its window, Mistral is Llama.
    fields["model_type"] = "llama" if model_type == "mistral" and window is None else model_type
    fields["window"] = window
    fields["rope_theta"] = rope.pop("rope_theta")
    fields["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    fields["positions"] = settings.get("max_position_embeddings")
    return fields


def config_of(shape: DecoderShape) -> HfConfig:
    kind = shape.kind
    settings: HfConfig = {
        "model_type": shape.model_type,
        "architectures": [kind.architecture],
        "hidden_act": "silu",
        **{key: getattr(shape, own) for own, key in {**_KEYS, **kind.keys}.items()},
        # The older spelling of the RoPE keys, which both transformers 4 and 5 read.
        "rope_theta": shape.rope_theta,
        "rope_scaling": shape.rope_scaling and dict(shape.rope_scaling),
    }
    if shape.positions:
        settings["max_position_embeddings"] = shape.positions
    if kind.window != "never":
        settings["sliding_window"] = shape.window
    if shape.window and kind.window != "always":
        settings["use_sliding_window"] = True
    if shape.window and kind.window == "by layer":
        settings["max_window_layers"] = 0
    return settings


def changed_to(shape: DecoderShape, published: HfConfig) -> HfConfig:
    """A base's `config.json`, with the values that `shape` has changed."""
    before = fields_in(published)
    if before is None:
        return config_of(shape)
    old = DecoderShape(**before)
    if any(getattr(shape, own) != getattr(old, own) for own in ("model_type", "window", "experts", "rope_scaling")):
        outdated = ("rope_parameters", "layer_types", *_EXPERT_COUNTS)
        return {key: value for key, value in published.items() if key not in outdated} | config_of(shape)

    settings = dict(published)
    has_other_heads = (shape.dim, shape.heads) != (old.dim, old.heads)
    for own, key in {**_KEYS, **shape.kind.keys}.items():
        if getattr(shape, own) != getattr(old, own) or (own in ("head_dim", "kv_heads") and has_other_heads):
            settings[key] = getattr(shape, own)
    if shape.layers != old.layers and settings.get("layer_types"):
        settings["layer_types"] = settings["layer_types"][:1] * shape.layers
    if shape.rope_theta != old.rope_theta:
        settings["rope_theta"] = shape.rope_theta
        for key in ("rope_parameters", "rope_scaling"):
            if "rope_theta" in (settings.get(key) or {}):
                settings[key] = settings[key] | {"rope_theta": shape.rope_theta}
    return settings
