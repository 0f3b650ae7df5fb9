"""Using a trained model: its loss on any data, and samples from it.

Each takes a run, a checkpoint, an export, an adapter, or a model on the Hub.
"""

import datetime
import gc
import logging
import math
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from skerry.checkpoint.load.checkpoint import Checkpoint, open_checkpoint
from skerry.checkpoint.load.provenance import GENERATION
from skerry.checkpoint.load.trained import TrainedModel
from skerry.config import Config, load_config
from skerry.config.changes import ORDER
from skerry.config.data import Reading
from skerry.config.load import Flag
from skerry.config.objective import taken_over
from skerry.data.chat.marking import Chat
from skerry.data.chat.messages import Message
from skerry.data.sampling.loader import open_data
from skerry.data.sampling.sizing import Sizing, WholeConversations, holding
from skerry.data.sources.inputs import Inputs, tokenizer_of_model, tokens_to_hold
from skerry.data.tokens.tokenizer import Tokenizer
from skerry.errors import InputError, RunError
from skerry.exporting.settings import settings_of, stop_ids
from skerry.metrics.fields import EvalFields, Scores
from skerry.metrics.meter import scores
from skerry.models import peft
from skerry.models.build import build_model
from skerry.models.filling import Fill
from skerry.models.hf.architecture import auto_class_of
from skerry.models.hf.experts import use_grouped_kernels
from skerry.models.hub import HUB_ID, ModelSource
from skerry.models.quantized.layers import PACKED
from skerry.models.registry import model_spec, with_adapter_settings
from skerry.models.spec import ModelSpec
from skerry.models.tuning import TunedSpec, merged
from skerry.models.unread import check_all_is_read
from skerry.objectives.choice import objective_of, summed_loss
from skerry.objectives.rewards import rewards_of
from skerry.parallel import device as devices
from skerry.parallel.mesh import Mesh
from skerry.parallel.parts import Part
from skerry.parallel.world import open_world
from skerry.run.answering import Answerer, answer_room, limits_of, stops_of

log = logging.getLogger(__name__)


class ModelLocation(NamedTuple):
    """Where a model is."""

    where: str
    trust_remote_code: bool = False
    base: str | None = None
    """The model that it was trained from, if that has moved."""

    def trained(self) -> TrainedModel | None:
        """None for a model or an adapter that is not Skerry's checkpoint."""
        path = Path(self.where).expanduser()
        is_on_hub = "/" in self.where and HUB_ID.fullmatch(self.where) and not path.parent.exists()
        if not is_on_hub and not any((path / name).is_file() for name in ("config.json", peft.CONFIG)):
            return TrainedModel(open_checkpoint(self.where), self.trust_remote_code, self.base)
        if self.base and not peft.is_adapter(ModelSource(self.where)):
            raise InputError(f"{self.where} is a whole model, and needs no --base. Remove it.")
        return None

    def settings(self) -> dict[str, dict[str, object]]:
        """The config of one that is not."""
        model: dict[str, object] = {"name": self.base or self.where, "trust_remote_code": self.trust_remote_code}
        return {"model": model, "lora": {"adapter": self.where} if self.base else {}}


def _data_defaults(saved: Checkpoint, own_data: bool) -> dict[str, object]:
    """The run's `data` section. What says how to read its files does not apply to the user's `own_data`."""
    data = dict(saved.manifest.config["data"])
    data.pop("tokenizer", None)
    data.pop("chat_template", None)  # The checkpoint's tokenizer has it.
    if own_data:
        for key in (*Reading.model_fields, "val_split", "val_tokens", "val_fraction"):
            data.pop(key, None)
    data.setdefault("micro_batch_size", max(1, 8192 // data["seq_len"]))  # One device, not an island.
    tokenizer = saved.path / "tokenizer"
    if tokenizer.exists():
        data["tokenizer"] = str(tokenizer)
    return data


def _objective_to_score(trained: TrainedModel | None, named: set[str]) -> dict[str, object]:
    """Only a run of DPO has a reference. Any other model is scored on the chosen answers of pairs."""
    names_rewards = "objective.rewards" in named
    stored = trained.saved.manifest.config.get("objective", {}) if trained else {}
    own = taken_over(stored, names_rewards)
    if (rewards := stored.get("rewards")) and not names_rewards and "rewards" not in own:
        log.info("To score the run's rewards too, add --objective.rewards %s.", shlex.quote(",".join(rewards)))
    if "objective.reward_weights" not in named and names_rewards:
        own.pop("reward_weights", None)
    if names_rewards and "data.val" in named:  # Its rows need have no replies.
        own |= {"name": "grpo", "beta": None, "best_by": None}
    if "data.val" in named and (names_rewards or own["name"] == "grpo"):
        own["val_prompts"] = sys.maxsize
    if own["name"] == "dpo":  # The data may have no pairs.
        del own["name"]
    return own


def _say_which_base(spec: ModelSpec, is_run: bool) -> None:
    if not isinstance(spec, TunedSpec):
        return
    if spec.quantization:
        log.info("The base is in %s%s.", spec.quantization.format, ", as it was in training" if is_run else "")
    elif spec.lora and not is_run:
        log.info("The adapter is on its base as that is published, with no rounding.")


@contextmanager
def _in_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise RunError("the GPU has too little memory for this model. Free it, or use the CPU as the device.") from None


def _stops_as_published(config: Config, inputs: Inputs) -> list[int]:
    assert inputs.chat
    return [inputs.chat.end_of_turn, *stop_ids(_generation_of(with_adapter_settings(config)))]


def _generation_of(config: Config) -> dict[str, Any] | None:
    sources = [ModelSource(config.lora.adapter)] if config.lora.adapter else []
    sources.append(ModelSource(config.model.name, config.model.revision))
    return next(filter(None, (source.json(GENERATION) for source in sources)), None)


def evaluate(place: ModelLocation, flags: Sequence[Flag]) -> EvalFields:
    trained = place.trained()
    named = {key.replace("-", "_") for key, _ in flags}
    if trained and "model.quantize" in named:
        raise InputError("a run is scored on the base that it was trained on. Remove --model.quantize.")
    if trained:
        defaults = {"data": _data_defaults(trained.saved, own_data="data.val" in named)}
        defaults["run"] = {"seed": trained.saved.manifest.settings.run.seed}  # It draws a `data.limit`.
        if trained.saved.manifest.settings.compute.precision == "fp32":  # So as to give the loss that the run gave.
            defaults["compute"] = {"precision": "fp32"}
    else:
        defaults = place.settings()
    objective = _objective_to_score(trained, named)
    beta = objective.pop("beta", None)
    config = load_config(None, flags, defaults | {"objective": objective})
    holds_out = bool(trained and config.data.val_fraction)  # Its validation data is a share of its training data.
    if not holds_out:
        if config.data.val is None:
            raise InputError("there is no data to score. Name some with --data.val.")
        config = config.replace(data={"train": config.model_dump(exclude_none=True)["data"]["val"]})
    inputs = Inputs(config, for_training=holds_out)
    spec = trained.spec if trained else model_spec(config, inputs.vocab_size)
    if spec.weights:
        check_all_is_read(spec)
    _say_which_base(spec, is_run=bool(trained))
    sizing = Sizing()
    if "data.seq_len" not in named and "data.val" in named:
        sizing = WholeConversations(spec.context)
        if not trained:
            config = config.replace(data={"seq_len": holding(config.data.seq_len, config, spec.context)})

    def scored(config: Config) -> Scores:
        model = build_model(config, spec, world)
        if trained:
            trained.fill(model.parts | model.buffers)
        else:
            spec.initialise(model.parts | model.buffers, config.run.seed)
        model.ready(world.device)
        objective = objective_of(config, model, world.device)
        if trained:
            trained.saved.fill(objective.state())
        sums = {name: summed_loss(model, objective, data.val_batches(name), world) for name in data.val_sets}
        if not config.objective.rewards:
            return scores(sums, data.val_bytes, rewards=None, by_reward=False)
        step = trained.saved.step if trained else 0
        stops = stops_of(trained.provenance) if trained else _stops_as_published(config, inputs)
        limits = limits_of(config, data, stops, config.objective.max_tokens, answer_room(config, spec))
        rewards = rewards_of(config.objective)
        with closing(Answerer(config, model, world, data, rewards, limits, lambda: (step, step))) as answerer:
            return scores(sums, data.val_bytes, answerer.validation(data.val_prompts), by_reward=False)

    with (
        _in_memory(),
        open_world(config) as world,
        closing(open_data(config, world, inputs, spec.vocab_size, {}, sizing=sizing)) as data,
    ):
        config = data.config.replace(objective={"beta": beta}) if data.config.objective.beta else data.config
        is_as_trained = trained and data.fingerprint == trained.saved.manifest.data
        if holds_out and not is_as_trained and not named & set(ORDER):
            raise InputError(
                "this run validates on a share of its training data, and that has changed since. "
                "Restore it, or name other data with --data.val."
            )
        found = scored(config)
        chose_fp16 = config.compute.precision == "auto" and devices.precision_on(world.device, config.compute) == "fp16"
        if chose_fp16 and not math.isfinite(found["val_loss"]):  # Some models' values pass its range.
            gc.collect()
            found = scored(config.replace(compute={"precision": "fp32"}))
        return {"step": trained.saved.step if trained else 0, **found}


class Loaded(NamedTuple):
    model: Any
    """Of `transformers`, with any adapters merged, and with the export's stop tokens."""
    tokenizer: Tokenizer | None
    chat_date: datetime.date | None = None


def _assembled(spec: ModelSpec, settings: Mapping[str, Any], fill: Fill, buffers: Mapping[str, torch.Tensor]) -> Any:
    """Adapters are merged, unless the base is quantised. Decoded, it might not fit the device that trained it."""
    model = spec.files.hf_model(dict(settings))
    names = list(spec.untuned.shapes())
    weights = dict(buffers)
    if isinstance(spec, TunedSpec) and spec.packings:
        use_grouped_kernels(model)
        spec.equip(model, Mesh(), torch.float32)
        names = [name for name in names if spec.layer_of(name) is None]
        for key, empty in model.named_parameters():
            if spec.layer_of(key) is not None:
                weights[key] = torch.empty_like(empty, device="cpu")
                fill({key.removesuffix(PACKED): Part.whole(weights[key])})
    weights |= {name: merged(spec, name, fill) for name in names}
    # A tied matrix is held once, so the head may be missing until it is tied again.
    model.load_state_dict(weights, strict=False, assign=True)
    model.tie_weights()
    return model


def _as_published(config: Config) -> Any:
    """transformers itself loads it, even if it is quantised in a way that its config says."""
    from transformers import AutoConfig

    name = str(ModelSource(config.model.name).folder or config.model.name)
    trust = config.model.trust_remote_code
    if "quantization_config" not in ModelSource(name).config():
        check_all_is_read(model_spec(config, None))
    auto_class = auto_class_of(AutoConfig.from_pretrained(name, trust_remote_code=trust))
    return auto_class.from_pretrained(name, trust_remote_code=trust)


def _on_the_host(place: ModelLocation) -> Loaded:
    import transformers

    generation = None
    chat_date = None
    if trained := place.trained():
        _say_which_base(trained.spec, is_run=True)
        tokenizer = trained.tokenizer
        settings, generation = settings_of(trained, tokenizer if trained.record else None, is_whole=True)
        buffers = {name: trained.tensor(name) for name in trained.held - trained.spec.shapes().keys()}
        model = _assembled(trained.spec, settings, trained.fill, buffers)
        generation = generation or {"eos_token_id": stop_ids(settings) or None}
        if date := trained.saved.manifest.config["data"].get("chat_date"):
            chat_date = datetime.date.fromisoformat(date)
    else:
        config = with_adapter_settings(load_config(None, (), place.settings()))
        tokenizer = tokenizer_of_model(config)
        if config.lora.adapter:
            spec = model_spec(config, tokens_to_hold(config.model, tokenizer))
            check_all_is_read(spec)
            _say_which_base(spec, is_run=False)
            model = _assembled(spec, spec.files.hf_config(), partial(spec.initialise, seed=0), buffers={})
            generation = _generation_of(config)
        else:
            model = _as_published(config)
    if generation:
        model.generation_config = transformers.GenerationConfig.from_dict(generation)
    return Loaded(model.eval(), tokenizer, chat_date)


@torch.no_grad()
def _overflows(model: Any) -> bool:
    """A model that passes fp16's range, as Gemma 3 does, does so on any text."""
    ids = torch.arange(8, device=model.device)[None]
    return bool(model(input_ids=ids).logits.isfinite().logical_not().any())


@_in_memory()
def load(place: ModelLocation, device: str = "auto") -> Loaded:
    compute = load_config(None, [("compute.device", device)]).compute
    target = devices.claim(compute, 0, 1)
    dtype = torch.float32 if target.type == "cpu" else devices.compute_dtype(compute, target)
    loaded = _on_the_host(place)
    loaded.model.to(target, dtype)
    if dtype == torch.float16 and _overflows(loaded.model):
        loaded = _on_the_host(place)
        loaded.model.to(target, torch.float32)
    return loaded


@dataclass(frozen=True)
class Sampling:
    tokens: int = 200
    temperature: float = 0.8
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if self.tokens < 1 or self.temperature < 0 or self.top_k < 0:
            raise InputError("tokens must be 1 or more, and temperature and top_k 0 or more.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"--top-p {self.top_p} is not a probability above 0. Use one such as 0.9.")
        if not self.temperature and (self.top_k or self.top_p < 1):
            raise InputError("--top-k and --top-p do nothing at --temperature 0. Remove one or the other.")


class Speaker:
    """`transformers` keeps the KV cache."""

    def __init__(self, loaded: Loaded, sampling: Sampling) -> None:
        if loaded.tokenizer is None:
            raise InputError("this model was trained on ids with no tokenizer, so it has no text to give.")
        self._model = loaded.model
        self._tokenizer = loaded.tokenizer
        self._chat = Chat(loaded.tokenizer, loaded.chat_date)
        self._sampling = sampling

    def _after(self, prompt: list[int], end_of_turn: int | None) -> list[int]:
        import transformers

        model = self._model
        tokenizer = self._tokenizer
        sampling = self._sampling
        if hasattr(model.config, "n_positions") and len(prompt) + sampling.tokens > model.config.n_positions:
            raise InputError(
                f"the prompt and --tokens pass the model's {model.config.n_positions} positions. Ask for fewer."
            )
        stops = {tokenizer.eos_id, *stop_ids(model.generation_config.to_dict())}
        if end_of_turn is not None:
            stops.add(end_of_turn)
        drawing = {"temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p}
        # The head may have more rows than the tokenizer has tokens.
        spare_ids = list(range(tokenizer.vocab_size, model.get_output_embeddings().weight.shape[0]))
        options = transformers.GenerationConfig(
            max_new_tokens=sampling.tokens,
            do_sample=bool(sampling.temperature),
            use_cache=True,
            eos_token_id=sorted(stops),
            pad_token_id=tokenizer.eos_id,
            suppress_tokens=spare_ids or None,
            **(drawing if sampling.temperature else {}),
        )
        ids = torch.tensor([prompt], device=model.device)
        with torch.random.fork_rng([] if model.device.type == "cpu" else [model.device], device_type=model.device.type):
            torch.manual_seed(sampling.seed)
            new = model.generate(ids, options, attention_mask=torch.ones_like(ids))[0, len(prompt) :].tolist()
        return new[:-1] if new[-1] in stops else new

    def continued(self, text: str) -> str:
        """The text and what follows it, up to the end of a document."""
        prompt = self._tokenizer.prompt(text)
        return self._tokenizer.decode(prompt + self._after(prompt, None))

    def reply(self, messages: Sequence[Message]) -> str:
        prompt = self._chat.prompt(messages)
        return self._tokenizer.decode(self._after(prompt, self._chat.end_of_turn))
