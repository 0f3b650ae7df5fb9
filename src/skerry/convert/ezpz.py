"""The flags of ezpz's `fsdp_tp` example."""

import itertools

from skerry.convert.conversion import Conversion
from skerry.errors import InputError
from skerry.models.native.presets import PRESETS, preset_name

# These three tables give Skerry's key for each of ezpz's flags.
_SHAPE = {
    "dim": "dim",
    "n-layers": "layers",
    "n-heads": "heads",
    "n-kv-heads": "kv_heads",
    "vocab-size": "vocab_size",
    "rope-theta": "rope_theta",
    "norm-eps": "norm_eps",
    "hidden-dim": "ffn_dim",
}
_PROFILER = {
    "profile-memory": "memory",
    "record-shapes": "record_shapes",
    "with-stack": "with_stack",
    "with-flops": "with_flops",
    "with-modules": "with_modules",
}
_CYCLE = {f"pytorch-profiler-{key}": key for key in ("wait", "warmup", "active", "repeat")}

# Flags that take no value.
_SWITCHES = (
    "fp32",
    "compile",
    "no-resume",
    "async-ckpt",
    "no-reshard-after-forward",
    "profile",
    "pyinstrument-profiler",
    "rank-zero-only",
    "acc-events",
    *_PROFILER,
    *(f"no-{key}" for key in _PROFILER),
)
# Flags that have no default, by the type of their value.
_TEXTS = (
    "model",
    "outdir",
    "reshard-after-forward",
    "sharding-strategy",
    "activation-checkpoint",
    "meta-init",
    "compile-mode",
    "loss-impl",
    "ckpt-dir",
    "ckpt-stage-dir",
    "dataset",
    "tokenizer-name",
    "hf-split",
    "hf-text-column",
)
_WHOLE = (
    "hidden-dim",
    "max-seq-len",
    "train-iters",
    "seed",
    "save-interval",
    "hf-limit",
    "num-workers",
    "test-batch-size",
    "lora-rank",
    *_CYCLE,
)
_REAL = ("ffn-dim-multiplier", "act-mem-budget", "lora-alpha")
_DATASET = "eliplutchok/fineweb-small-sample"
_TOKENIZER = "meta-llama/llama-2-7b-hf"

_DEFAULTS: dict[str, bool | int | float | None] = {
    "dim": 256,
    "n-layers": 32,
    "n-heads": 32,
    "n-kv-heads": 4,
    "multiple-of": 360,
    "vocab-size": 32000,
    "rope-theta": 1e4,
    "norm-eps": 1e-5,
    "lr": 3e-3,
    "epochs": 5,
    "batch-size": 1,
    "seq-len": 1024,
    "max-grad-norm": 1.0,
    "tp": 2,
    "dp-replicate": 1,
    "dp-shard": -1,
    "loss-chunk-size": 1024,
    **dict.fromkeys(_SWITCHES, False),
    **dict.fromkeys([*_TEXTS, *_WHOLE, *_REAL]),
}
# One rank's batch, where a preset changes those defaults.
_PRESET_BATCHES = {
    "debug": {"seq-len": 256, "batch-size": 1},
    "small": {"seq-len": 2048, "batch-size": 4},
    "medium": {"seq-len": 2048, "batch-size": 4},
    "large": {"seq-len": 2048, "batch-size": 2},
    "xl": {"seq-len": 2048, "batch-size": 1},
    "xxl": {"seq-len": 4096, "batch-size": 1},
    "xxxl": {"seq-len": 4096, "batch-size": 1},
    "agpt-2b": {"seq-len": 8192, "batch-size": 1},
    "agpt-20b": {"seq-len": 2048, "batch-size": 1},
}


def _value(key: str, text: str | None) -> bool | int | float | str:
    """`text` is None if the flag came without a value."""
    if key not in _DEFAULTS:
        return True  # `Conversion` refuses it, and names the nearest flag.
    if key in _SWITCHES:
        if text is not None:
            raise InputError(f"--{key} takes no value.")
        return True
    if text is None:
        if key == "reshard-after-forward":
            return "always"
        raise InputError(f"--{key} takes a value.")
    if key in _TEXTS:
        return text
    whole = key in _WHOLE or type(_DEFAULTS[key]) is int
    try:
        return int(text) if whole else float(text)
    except ValueError:
        wanted = "a whole number" if whole else "a number"
        raise InputError(f"--{key} {text!r} should be {wanted}.") from None


def _read(words: list[str]) -> dict[str, bool | int | float | str]:
    """What comes before the first flag, such as `python -m ezpz.examples.fsdp_tp`, is passed over."""
    words = ["--profile" if word == "-p" else word for word in words]
    words = list(itertools.dropwhile(lambda word: not word.startswith("--"), words))
    given = {}
    while words:
        word = words.pop(0)
        if not word.startswith("--"):
            raise InputError(f"{word!r} follows no flag that takes it.")
        key, equals, attached = word[2:].partition("=")
        key = "activation-checkpoint" if key == "ac" else key.replace("_", "-")
        if equals:
            text = attached
        elif key not in _SWITCHES and words and not words[0].startswith("--"):
            text = words.pop(0)
        else:
            text = None
        given[key] = _value(key, text)
    return given


def _native_model(old: Conversion, preset: str | None) -> None:
    """A preset takes only the flags that were given. With no preset, ezpz's defaults apply too."""
    shape = {new: old[key] for key, new in _SHAPE.items() if key in old.given or not preset}
    if "vocab-size" not in old.given:
        if old["dataset"] not in ("random", "mnist"):
            # It follows the tokenizer, and the default is that of ezpz's own.
            shape["vocab_size"] = None if old["tokenizer-name"] else old["vocab-size"]
        elif preset:
            shape["vocab_size"] = PRESETS[preset]["vocab_size"]
    old.set("model", name=preset or "debug", **shape)

    if old["hidden-dim"]:
        old.without_effect("--hidden-dim gives the width outright", "multiple-of", "ffn-dim-multiplier")
        return
    if not preset or "multiple-of" in old.given:
        old.set("model", ffn_multiple_of=old["multiple-of"])
    old.set("model", ffn_multiplier=old["ffn-dim-multiplier"])


def _model(old: Conversion, preset: str | None) -> None:
    old.without_effect("the rotary embedding has no table, so any length works", "max-seq-len")
    old.without_effect("every model is built on the meta device", "meta-init")
    if old["model"] and not preset:
        old.set("model", name=old["model"])
        old.without_effect("a Hub model has its own shape, in ezpz too", *_SHAPE, "multiple-of", "ffn-dim-multiplier")
    else:
        _native_model(old, preset)


def _data_ranks(old: Conversion, ranks: int | None) -> int:
    """Checks the mesh against the job's ranks, if they are known, and counts the ranks that have rows of their own."""
    tp = old["tp"]
    replicate = old["dp-replicate"]
    shard = old["dp-shard"]  # Below 1, it is all the ranks that are left.
    if tp < 1 or replicate < 1:
        valid = False
    elif not ranks:
        valid = True
    elif shard > 0:
        valid = ranks == tp * replicate * shard
    else:
        valid = ranks % (tp * replicate) == 0
    if not valid:
        raise InputError(
            f"--tp {tp}, --dp-replicate {replicate} and --dp-shard {shard} do not make {ranks or 'a count of'} ranks."
        )
    return ranks // tp if ranks else replicate * max(shard, 1)


def _layout(old: Conversion, data_ranks: int) -> None:
    old.set("parallel", tp=old["tp"], replicate=old["dp-replicate"])
    if old["dp-shard"] > 0:
        old.set("parallel", shard=old["dp-shard"])
    old.set("data", seq_len=old["seq-len"], batch_size=old["batch-size"] * data_ranks)


def _data(old: Conversion, is_native: bool) -> None:
    dataset = old["dataset"] or _DATASET
    old.set("data", train=dataset)
    if dataset != "random":
        old.set("data", pack=False)
    old.without_effect("one thread reads ahead, many times faster than a GPU trains", "num-workers")
    old.without_effect("validation uses the training batch, and its loss does not depend on it", "test-batch-size")
    if dataset in ("random", "mnist"):
        old.without_effect(f"{dataset} is not text", "tokenizer-name", "hf-")
    else:
        old.set("data", tokenizer=old["tokenizer-name"], split=old["hf-split"], text_column=old["hf-text-column"])
        if old["hf-limit"] and old["hf-limit"] > 0:
            old.set("data", limit=old["hf-limit"])
        if not old["tokenizer-name"] and is_native:
            old.set("data", tokenizer=_TOKENIZER)
            old.note(f"ezpz's tokenizer, {_TOKENIZER}, is gated, and needs HF_TOKEN.")

    if dataset == "random":
        old.set("run", steps=old["train-iters"] or 1000)
        old.without_effect("random data has no epochs", "epochs")
    else:
        old.set("run", epochs=old["epochs"], steps=old["train-iters"] or None)  # The shorter ends the run.


def _compute(old: Conversion) -> None:
    # Whether each of FSDP's strategies frees the gathered weights after the forward pass.
    strategies = {
        "full_shard": True,
        "shard_grad_op": False,
        "no_shard": False,
        "hybrid_shard": True,
        "hybrid_shard_zero2": False,
    }
    reshard = old.choice("sharding-strategy", strategies) if old["sharding-strategy"] else True
    if old["reshard-after-forward"]:
        reshard = old.choice("reshard-after-forward", {"always": True, "never": False})
    old.set("parallel", reshard_after_forward=reshard and not old["no-reshard-after-forward"])
    old.set("compute", precision="fp32" if old["fp32"] else None, compile=old["compile"], loss=old["loss-impl"])
    if old["activation-checkpoint"]:
        kinds = {"none": "none", "block": "block", "full": "block", "selective": "selective"}
        old.set("compute", activation_checkpoint=old.choice("activation-checkpoint", kinds))
    if old["compile"]:
        old.set("compute", compile_mode=old["compile-mode"], memory_budget=old["act-mem-budget"])
    else:
        old.without_effect("there is no --compile", "compile-mode", "act-mem-budget")
    if old["loss-impl"] in ("eager", "compiled", "loss-parallel"):
        old.without_effect("this loss holds all its logits", "loss-chunk-size")
    elif old["loss-impl"] or "loss-chunk-size" in old.given:
        old.set("compute", loss_chunk=old["loss-chunk-size"])


def _saving_and_profiling(old: Conversion) -> None:
    old.set("run", dir=old["outdir"] or old["ckpt-dir"], seed=old["seed"])
    old.set("checkpoint", every=old["save-interval"], resume="never" if old["no-resume"] else None)
    old.set("checkpoint", asynchronous=old["async-ckpt"], stage_dir=old["ckpt-stage-dir"])
    if old["outdir"] and old["ckpt-dir"]:
        old.set("checkpoint", remote=old["ckpt-dir"])
        old.note("Checkpoints are written in the run folder, and copied to --ckpt-dir.")
    old.set("profile", pyinstrument=old["pyinstrument-profiler"] or None)
    if old["profile"]:
        old.set("profile", torch=True, **{new: old[key] for key, new in _CYCLE.items()})
        old.set("profile", **{new: not old[f"no-{key}"] for key, new in _PROFILER.items()})
        old.without_effect("each cycle has a trace and a table of its own", "acc-events")
    else:
        old.without_effect(
            "there is no --profile", *_PROFILER, *(f"no-{key}" for key in _PROFILER), *_CYCLE, "acc-events"
        )
    if old["profile"] or old["pyinstrument-profiler"]:
        old.set("profile", all_ranks=not old["rank-zero-only"])
    else:
        old.without_effect("no profiler is on", "rank-zero-only")


def convert(words: list[str], ranks: int | None) -> str:
    """The run file for ezpz's command line. `ranks` is the size of its job, if that is known."""
    given = _read(words)
    preset = preset_name(str(given["model"])) if given.get("model") else None
    old = Conversion("ezpz", given, {**_DEFAULTS, **_PRESET_BATCHES.get(preset or "", {})})
    data_ranks = _data_ranks(old, ranks)
    _model(old, preset)
    _layout(old, data_ranks)
    if not ranks and old["dp-shard"] < 1:
        old.note(
            f"data.batch_size counts the whole island, taken to be {data_ranks * old['tp']} ranks. "
            "For another count, convert with --ranks N."
        )
    old.set(
        "optim",
        name="adamw",
        lr=old["lr"],
        warmup_steps=0,
        decay="none",
        clip=old["max-grad-norm"],
        decay_vectors=True,
    )
    old.set("log", every=1)
    if old["lora-rank"]:
        old.set("lora", rank=old["lora-rank"], alpha=old["lora-alpha"])
    else:
        old.without_effect("LoRA is off", "lora-")
    _data(old, is_native=bool(preset) or not old["model"])
    _compute(old)
    _saving_and_profiling(old)
    return old.text()
