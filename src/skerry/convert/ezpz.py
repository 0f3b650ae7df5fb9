"""The flags of ezpz's `fsdp_tp` example."""

import itertools
from typing import Any

from skerry.convert.conversion import Conversion
from skerry.errors import InputError
from skerry.models.native.presets import PRESETS, preset_name

_SHAPE = {
    "dim": "dim",
    "n-layers": "layers",
    "n-heads": "heads",
    "n-kv-heads": "kv_heads",
    "vocab-size": "vocab_size",
}
_SHAPE |= {"rope-theta": "rope_theta", "norm-eps": "norm_eps", "hidden-dim": "ffn_dim"}
_SWITCHES = "fp32 compile no-resume async-ckpt no-reshard-after-forward profile pyinstrument-profiler rank-zero-only"
_PROFILER = {"profile-memory": "memory"} | {
    k.replace("_", "-"): k for k in ("record_shapes", "with_stack", "with_flops", "with_modules")
}
_CYCLE = {f"pytorch-profiler-{key}": key for key in ("wait", "warmup", "active", "repeat")}
_TEXTS = (
    "model outdir reshard-after-forward sharding-strategy activation-checkpoint meta-init compile-mode loss-impl "
    "ckpt-dir ckpt-stage-dir dataset tokenizer-name hf-split hf-text-column"
)
_WHOLE = "hidden-dim max-seq-len train-iters seed save-interval hf-limit num-workers test-batch-size"
_DEFAULTS: dict[str, Any] = {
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
    **dict.fromkeys([*_SWITCHES.split(), *_PROFILER], False),
    **dict.fromkeys([*_TEXTS.split(), *_WHOLE.split(), *_CYCLE, "ffn-dim-multiplier", "act-mem-budget"]),
}
# The sequence length and rows a rank that come with each preset.
_ROWS = {"debug": (256, 1), "small": (2048, 4), "medium": (2048, 4), "large": (2048, 2), "xl": (2048, 1)}
_ROWS |= {"xxl": (4096, 1), "xxxl": (4096, 1), "agpt-2b": (8192, 1), "agpt-20b": (2048, 1)}


def _read(words: list[str]) -> dict[str, Any]:
    """What comes before the first flag, such as `python -m ezpz.examples.fsdp_tp`, is passed over."""
    given, words = dict[str, Any](), list(itertools.dropwhile(lambda word: not word.startswith("--"), words))
    while words:
        if not (word := words.pop(0)).startswith("--"):
            raise InputError(f"{word!r} follows no flag that takes it.")
        key, equals, text = word[2:].partition("=")
        key = "activation-checkpoint" if key == "ac" else key.replace("_", "-")
        if _DEFAULTS.get(key) is not False and not equals and words and not words[0].startswith("--"):
            equals, text = "=", words.pop(0)
        if key not in _DEFAULTS or (_DEFAULTS[key] is False and not equals):
            given[key] = True
        elif key == "reshard-after-forward" and not equals:
            given[key] = "always"
        elif not equals or _DEFAULTS[key] is False:
            raise InputError(f"--{key} takes {'no' if equals else 'a'} value.")
        else:
            whole = type(_DEFAULTS[key]) is int or key in _WHOLE.split() or key in _CYCLE
            try:
                given[key] = text if key in _TEXTS.split() else int(text) if whole else float(text)
            except ValueError:
                raise InputError(f"--{key} {text!r} should be a {'whole ' * whole}number.") from None
    return given


def _model(old: Conversion) -> tuple[int, int]:
    """Returns the sequence length and the rows a rank."""
    name, given = old["model"], old.given
    preset = preset_name(name) if name else None
    old.without_effect("the rotary embedding has no table, so any length works", "max-seq-len")
    old.without_effect("every model is built on the meta device", "meta-init")
    seq_len, rows = _ROWS.get(preset or "", (old["seq-len"], old["batch-size"]))
    if name and not preset:
        old.set("model", name=name)
        old.without_effect("a Hub model has its own shape, in ezpz too", *_SHAPE, "multiple-of", "ffn-dim-multiplier")
    else:
        old.set(
            "model",
            name=preset or "debug",
            **{new: old[key] for key, new in _SHAPE.items() if key in given or not preset},
        )
        if "vocab-size" not in given and (old["dataset"] or "random") in ("random", "mnist"):
            old.set("model", vocab_size=PRESETS[preset]["vocab_size"] if preset else None)
        elif "vocab-size" not in given:
            old.unset("model", "vocab_size")
        if old["hidden-dim"]:
            old.without_effect("--hidden-dim gives the width outright", "multiple-of", "ffn-dim-multiplier")
        elif not preset or {"multiple-of", "ffn-dim-multiplier"} & given.keys():
            multiple = old["multiple-of"] if not preset or "multiple-of" in given else None
            old.set("model", ffn_multiple_of=multiple, ffn_multiplier=old["ffn-dim-multiplier"])
    return given.get("seq-len", seq_len), given.get("batch-size", rows)


def _data(old: Conversion) -> None:
    dataset = old["dataset"] or "random"
    old.set("data", train=dataset, pack=None if dataset == "random" else False)
    old.without_effect("one thread reads ahead, many times faster than a GPU trains", "num-workers")
    old.without_effect("validation uses the training batch, and its loss does not depend on it", "test-batch-size")
    if dataset in ("random", "mnist"):
        old.without_effect(f"{dataset} is not text", "tokenizer-name", "hf-")
    else:
        old.set("data", tokenizer=old["tokenizer-name"], split=old["hf-split"], text_column=old["hf-text-column"])
        old.set("data", limit=old["hf-limit"] if (old["hf-limit"] or 0) > 0 else None)
        if not old["tokenizer-name"]:
            old.note("There is no --tokenizer_name, so a preset trains on bytes. Set data.tokenizer.")
    if not old["dataset"]:
        old.note("There is no --dataset, so the data is random. Set data.train.")
    if dataset == "random" or old["train-iters"]:
        old.set("run", steps=old["train-iters"] or 1000)
        old.without_effect(
            "--train-iters sets the length" if old["train-iters"] else "random data has no epochs", "epochs"
        )
    else:
        old.set("run", epochs=old["epochs"])


def _compute(old: Conversion) -> None:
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
        old.set(
            "profile",
            torch=True,
            **{new: old[key] for key, new in (_PROFILER | _CYCLE).items() if key in old.given},
        )
    else:
        old.without_effect("there is no --profile", *_PROFILER, *_CYCLE)
    if old["profile"] or old["pyinstrument-profiler"]:
        old.set("profile", all_ranks=not old["rank-zero-only"])
    else:
        old.without_effect("no profiler is on", "rank-zero-only")


def convert(words: list[str], ranks: int | None) -> str:
    old = Conversion("ezpz", _read(words), _DEFAULTS)
    tp, replicate, shard = old["tp"], old["dp-replicate"], old["dp-shard"]
    if min(tp, replicate) < 1 or (
        ranks and (ranks % (tp * replicate) or (shard > 0 and ranks != tp * replicate * shard))
    ):
        raise InputError(
            f"--tp {tp}, --dp-replicate {replicate} and --dp-shard {shard} do not make {ranks or 'a count of'} ranks."
        )
    data_ranks = ranks // tp if ranks else replicate * max(shard, 1)
    seq_len, rows = _model(old)
    old.set("parallel", tp=tp, replicate=replicate, shard=shard if shard > 0 else None)
    old.set("data", seq_len=seq_len, batch_size=rows * data_ranks)
    if not ranks and shard < 1:
        old.note(
            f"data.batch_size counts the whole island, taken to be {data_ranks * tp} ranks. "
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
    _data(old)
    _compute(old)
    _saving_and_profiling(old)
    return old.text()
