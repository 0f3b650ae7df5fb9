"""Using a trained model: its loss on any data, and samples from it. Both take a run, a checkpoint or an export."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from skerry.checkpoint.export import hf_settings, tokenizer_of
from skerry.checkpoint.store import Saved, open_checkpoint
from skerry.config import load_config
from skerry.config.data import Reading
from skerry.data.loader import open_data
from skerry.data.sources import Inputs
from skerry.data.tokenizer import load_tokenizer
from skerry.errors import InputError
from skerry.losses import choose_loss
from skerry.metrics.meter import scores
from skerry.models.build import build_model
from skerry.models.registry import model_spec, spec_from
from skerry.parallel import device as devices
from skerry.parallel.world import open_world
from skerry.training.step import summed_loss


def _checkpoint(where: str) -> Saved | None:
    """None for a folder that transformers loads."""
    return None if (Path(where) / "config.json").is_file() else open_checkpoint(where)


def _data_defaults(saved: Saved, own_data: bool) -> dict[str, object]:
    """The run's `data` section. What says how to read its files does not apply to the user's `own_data`."""
    data = dict(saved.meta["config"]["data"])
    data.pop("tokenizer", None)
    if own_data:
        for key in (*Reading.model_fields, "val_split", "val_tokens"):
            data.pop(key, None)
    data.setdefault("micro_batch_size", max(1, 8192 // data["seq_len"]))  # One device, not an island.
    tokenizer = saved.path / "tokenizer"
    if tokenizer.exists():
        data["tokenizer"] = str(tokenizer)
    return data


def evaluate(where: str, flags: Sequence[tuple[str, str]], trust_remote_code: bool = False) -> dict[str, Any]:
    """The fields of a validation, as JSON."""
    saved = _checkpoint(where)
    if saved:
        own_data = any(key == "data.val" for key, _ in flags)
        defaults = {"data": _data_defaults(saved, own_data)}
    else:
        defaults = {
            "model": {"name": where, "trust_remote_code": trust_remote_code},
            "data": {"tokenizer": where},
        }
    config = load_config(None, flags, defaults)
    if config.data.val is None:
        raise InputError("there is no data to score. Name some with --data.val.")
    config = config.replace(data={"train": config.model_dump(exclude_none=True)["data"]["val"]})
    inputs = Inputs(config, for_training=False)
    spec = spec_from(saved.meta["model"], trust_remote_code) if saved else model_spec(config, inputs.vocab_size)
    with (
        open_world(config) as world,
        closing(open_data(config, world, inputs, spec.vocab_size, {})) as loaded,
    ):
        model = build_model(config, spec, world, steps=1)
        parts = model.parts | model.buffers
        if saved:
            saved.fill({saved.weights_key(name): part for name, part in parts.items()})
        else:
            spec.initialise(parts, config.run.seed)
        model.ready(world.device)
        loss = choose_loss(config, spec.vocab_size, world.device, model.compiled)
        loss_sum, targets = summed_loss(model, loss, loaded.val_batches(), world)
        return {"step": saved.step if saved else 0, **scores(loss_sum, targets, loaded.val_bytes)}


def _hf_model(saved: Saved, trust_remote_code: bool) -> Any:
    """A checkpoint's model in `transformers`, with its weights."""
    spec = spec_from(saved.meta["model"], trust_remote_code)
    model = spec.hf_model(hf_settings(saved, spec))
    weights = {name: saved.weights(name) for name in saved.names("model/")}
    # A checkpoint holds a tied matrix once, so the head may be missing until it is tied again.
    model.load_state_dict(weights, strict=False, assign=True)
    model.tie_weights()
    return model


def generate(
    where: str,
    prompt: str,
    tokens: int,
    temperature: float,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int = 0,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> str:
    """The prompt and what follows it, up to the end of a document. `transformers` keeps the KV cache."""
    saved = _checkpoint(where)
    tokenizer = tokenizer_of(saved) if saved else load_tokenizer(where)
    if tokenizer is None:
        raise InputError(f"{where} was trained on ids with no tokenizer, so it has no text to give.")
    compute = load_config(None, [("compute.device", device)]).compute
    place = devices.claim(compute, 0, 1)
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model: Any
    if saved:
        model = _hf_model(saved, trust_remote_code)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(where, trust_remote_code=trust_remote_code)
    dtype = torch.float32 if place.type == "cpu" else devices.compute_dtype(compute, place)
    model.to(place, dtype).eval()

    start = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    prompt_ids = start + tokenizer.encode(prompt)
    # With nothing to go on, the model begins a document, as it does after the end of one.
    ids = torch.tensor([prompt_ids or [tokenizer.eos_id]], device=place)
    if hasattr(model.config, "n_positions") and ids.shape[1] + tokens > model.config.n_positions:
        raise InputError(
            f"the prompt and --tokens pass the model's {model.config.n_positions} positions. Ask for fewer."
        )
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p} if temperature else {}
    # The head may have more rows than the tokenizer has tokens.
    spare_ids = list(range(tokenizer.vocab_size, model.get_output_embeddings().weight.shape[0]))
    options = transformers.GenerationConfig(
        max_new_tokens=tokens,
        do_sample=bool(temperature),
        use_cache=True,
        eos_token_id=tokenizer.eos_id,
        pad_token_id=tokenizer.eos_id,
        suppress_tokens=spare_ids or None,
        **sampling,
    )
    torch.manual_seed(seed)
    generated = model.generate(ids, options, attention_mask=torch.ones_like(ids))
    return tokenizer.decode(generated[0].tolist())
