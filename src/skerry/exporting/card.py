"""An export's model card. It may be published, so it names no path and no data but what is on the Hub."""

import json
from contextlib import suppress
from pathlib import Path

from skerry.checkpoint.load.choosing import validations
from skerry.checkpoint.load.trained import TrainedModel
from skerry.models.hub import CARD, HUB_ID
from skerry.models.tuning import TunedSpec

_LICENCE_KEYS = ("license", "license_name", "license_link")


def _licence_of(base_card: Path | None) -> dict[str, str]:
    """A fine-tuned model stays under its base's."""
    import huggingface_hub as hub
    import yaml

    stated = {}
    with suppress(ValueError, yaml.YAMLError):
        stated = (base_card and hub.metadata_load(base_card)) or {}
    return {key: stated[key] for key in _LICENCE_KEYS if isinstance(stated.get(key), str)}


def _facts(model: TrainedModel) -> dict[str, str]:
    manifest = model.saved.manifest
    spec = model.spec
    optim = manifest.settings.optim
    facts = {"Parameters": f"{spec.untuned.counts.parameters:,}", "Trained parameters": f"{spec.counts.trained:,}"}
    if isinstance(spec, TunedSpec) and spec.lora:
        facts["LoRA"] = f"rank {spec.lora.rank}, alpha {spec.lora.alpha:g}"
    if isinstance(spec, TunedSpec) and spec.quantization:
        facts["Frozen matrices in training"] = spec.quantization.format
    facts["Steps"] = f"{model.saved.step:,}"
    facts["Tokens, with padding"] = f"{manifest.sync.run_tokens:,}"
    facts["Sequence length"] = f"{manifest.settings.data.seq_len:,}"
    facts["Optimizer"] = f"{optim.name}, with a peak learning rate of {optim.lr:g}"
    objective = manifest.settings.objective
    if objective.name == "dpo":
        facts["Objective"] = f"DPO, with a beta of {objective.beta:g}"
    elif objective.name == "grpo":
        facts["Objective"] = f"GRPO, with {objective.group_size} answers to each prompt"
        del facts["Tokens, with padding"]
    scores = validations(model.saved.path)
    if own := scores.get(model.saved.step):
        before = f", from {scores[0].shown} at the start" if 0 in scores else ""
        facts[own.name.capitalize()] = own.shown + before
    return facts


def base_note(model: TrainedModel, is_adapter: bool) -> str | None:
    """Which base an export has or needs, if the run's was quantised."""
    if not isinstance(model.spec, TunedSpec) or model.spec.quantization is None:
        return None
    format = model.spec.quantization.format
    if is_adapter:
        note = f"The adapter was trained beside its base in {format}, and does best on the same rounding."
        if model.spec.experts and format in ("nf4", "int8"):
            note += " bitsandbytes does not round stacked experts, so only the merged export has exactly that model."
        return note
    return f"The weights are those of the base in {format}, as in training, decoded and with any adapters merged in."


def write_card(folder: Path, model: TrainedModel, base_card: Path | None, is_adapter: bool) -> None:
    record = model.record
    is_tuned = bool(record and (record.weights or model.saved.manifest.settings.model.pretrained))
    base = record.name if record and is_tuned and HUB_ID.fullmatch(record.name) else None
    header: dict[str, object] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["skerry"],
        **({"base_model": base} if base else {}),
        **(_licence_of(base_card) if is_tuned else {}),
    }
    what = "a LoRA adapter" if is_adapter else "a language model"
    how = "trained from scratch"
    if is_tuned:
        how = f"fine-tuned from [{base}](https://huggingface.co/{base})" if base else "fine-tuned from a local model"
    lines = ["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---", ""]
    lines += [f"This is {what}, {how} with Skerry.", ""]
    if note := base_note(model, is_adapter):
        lines += [note, ""]
    if model.provenance.end_of_turn is not None:
        lines += ["It was trained on conversations, so give it messages through its chat template.", ""]
        if is_adapter:
            stop = model.provenance.end_of_turn
            lines += [f"PEFT keeps the base's stop tokens, so pass `eos_token_id={stop}` to `generate`.", ""]
    lines += ["| Training | |", "|---|---|", *(f"| {name} | {value} |" for name, value in _facts(model).items())]
    (folder / CARD).write_text("\n".join(lines) + "\n", encoding="utf-8")
