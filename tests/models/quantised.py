"""References for quantised weights: bitsandbytes' rounding, and models in the forms in which they are published."""

import json
import re

import torch
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D


def as_bitsandbytes_rounds(matrix, format):
    from bitsandbytes import functional

    if format == "int8":
        codes, largest, _ = functional.int8_vectorwise_quant(matrix.contiguous())
        return functional.int8_vectorwise_dequant(codes, largest)
    return functional.dequantize_4bit(*functional.quantize_4bit(matrix.contiguous(), blocksize=64, quant_type=format))


@torch.no_grad()
def round_blocks(model, format):
    """In place: the linear layers but the head, and each matrix of a stack of experts."""
    for name, module in model.named_modules():
        matrices = []
        if isinstance(module, torch.nn.Linear | Conv1D) and name != "lm_head" and "router" not in name:
            matrices = [module.weight]
        elif name.endswith(".experts"):
            matrices = [*module.gate_up_proj, *module.down_proj]
        for matrix in matrices:
            matrix = matrix.T if isinstance(module, Conv1D) or getattr(module, "is_transposed", False) else matrix
            matrix.copy_(as_bitsandbytes_rounds(matrix, format))


def _bnb(key, matrix, format, is_nested):
    from bitsandbytes import functional

    codes, state = functional.quantize_4bit(matrix, blocksize=64, quant_type=format, compress_statistics=is_nested)
    return {key: codes} | {f"{key}.{name}": own.clone() for name, own in state.as_dict(packed=True).items()}


def _fp8(key, matrix):
    tiles = matrix.unflatten(1, (-1, 16)).unflatten(0, (-1, 8))
    scales = tiles.abs().amax((1, 3), keepdim=True) / 448
    return {key: (tiles / scales).to(torch.float8_e4m3fn).view(matrix.shape), f"{key}_scale_inv": scales[:, 0, :, 0]}


def _mxfp4(key, stack):
    experts, inputs, outputs = stack.shape
    codes = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    return {f"{key}_blocks": codes, f"{key}_scales": torch.randint(119, 123, codes.shape[:3], dtype=torch.uint8)}


_MATRICES = r"layers\.(?!0\.self_attn\.o_proj).*_proj\.weight"
_BNB = {
    "quant_method": "bitsandbytes",
    "load_in_4bit": True,
    "llm_int8_skip_modules": ["lm_head", "model.layers.0.self_attn.o_proj"],
}
# For each: its quantization_config, the keys that it covers, and what is stored for one of them.
FORMS = {
    "nf4": (
        _BNB | {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        _MATRICES,
        lambda key, matrix: _bnb(key, matrix, "nf4", is_nested=True),
    ),
    "fp4": (_BNB, _MATRICES, lambda key, matrix: _bnb(key, matrix, "fp4", is_nested=False)),
    "fp8": ({"quant_method": "fp8", "weight_block_size": [8, 16], "activation_scheme": "dynamic"}, _MATRICES, _fp8),
    "mxfp4": ({"quant_method": "mxfp4"}, r"experts\.(gate_up|down)_proj$", _mxfp4),
}


def publish(folder, form):
    """Rewrites a saved model's files."""
    settings, pattern, stored = FORMS[form]
    tensors = {}
    for path in folder.glob("*.safetensors"):
        for key, tensor in load_file(path).items():
            tensors |= stored(key, tensor) if re.search(pattern, key) else {key: tensor}
        path.unlink()
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    save_file({key: own.contiguous() for key, own in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def as_transformers_decodes(folder, form):
    import transformers

    if form in ("nf4", "fp4"):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map="cpu")
        return model.dequantize().requires_grad_()
    decoding = (transformers.FineGrainedFP8Config if form == "fp8" else transformers.Mxfp4Config)(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, quantization_config=decoding)
    return model.float()
