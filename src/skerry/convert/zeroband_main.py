"""The keys of zeroband's main branch, which trained INTELLECT-1."""

from pydantic import JsonValue

from skerry.convert.conversion import Conversion
from skerry.convert.zeroband_shared import CODECS, DATA, HARDWARE, YES, data, hardware, model, saving_and_logging
from skerry.errors import InputError

OWN_KEYS = ("name_model", "type_model", "optim.", "train.micro_bs", "train.ac_ckpt")
"""How the keys begin that show a run to be of this branch."""
_UNUSED = {
    "the run's name and id follow its folder": ("run_id", "run_name", "wandb_resume"),
    "islands meet through diloco.store or diloco.coordinator": (
        "ccoip_master_addr",
        "ccoip_master_connection_attempts",
    ),
    "an exchange is tried until it works": ("diloco.retry_all_reduce",),
    "the loss is always fused, in chunks": ("train.fused_linear_ce", "optim.num_chunks"),
    "every checkpoint is copied": ("ckpt.remote.interval",),
    "a checkpoint has its own place in the data": (
        *("ckpt.remote_data_path", "ckpt.remote_data_load", "ckpt.data_path"),
        *("ckpt.skip_dataloader", "ckpt.token_count"),
    ),
    "a joiner catches up from all members": ("ckpt.live_recovery_rank_src",),
}
DEFAULTS: dict[str, dict[str, JsonValue]] = {
    "": {
        "name_model": "150M",
        "type_model": "llama3",
        "project": "zeroband",
        "metric_logger_type": "wandb",
        "log_level": "INFO",
        "log_all_rank": False,
        **{key: None for keys in _UNUSED.values() for key in keys},
    },
    "data.": DATA | {"dataset_name_or_paths": "datasets/fineweb-edu", "num_workers": 4},
    "optim.": {
        "sched_type": "cosine",
        "warmup_steps": 1000,
        "stable_steps": 80_000,
        "total_steps": 88_000,
        "batch_size": 512,
        "z_loss": False,
        "z_loss_weight": 2e-4,
    },
    "optim.optim.": {"type": "adam", "lr": 4e-4, "weight_decay": 0.1, "betas1": 0.9, "betas2": 0.95},
    "train.": HARDWARE | {"micro_bs": 1, "ac_ckpt": False},
    "diloco.": {"inner_steps": None, "outer_lr": 0.7, "compression": "no"},
    "ckpt.": {"path": None, "interval": None, "resume": None, "topk": None, "remote.path": None},
}
_TOKENIZERS = {"llama2": "mistralai/Mistral-7B-v0.1", "llama3": "meta-llama/Meta-Llama-3-8B"}


def _optimizer(old: Conversion) -> None:
    if old["optim.optim.type"] != "adam":
        raise InputError(f"Skerry has no {old['optim.optim.type']} optimizer. Convert with adam; then try muon.")
    betas = [old["optim.optim.betas1"], old["optim.optim.betas2"]]
    # Its `adam` is AdamW.
    old.set("optim", name="adamw", lr=old["optim.optim.lr"], betas=betas, decay_vectors=True)
    old.set("optim", weight_decay=old["optim.optim.weight_decay"])
    if old.choice("optim.z_loss", YES):
        old.set("optim", z_loss=old["optim.z_loss_weight"])
    else:
        old.without_effect("optim.z_loss is off", "optim.z_loss_weight")


def _schedule(old: Conversion) -> None:
    steps = old["optim.total_steps"]
    warmup_steps = old["optim.warmup_steps"]
    decay = old.choice("optim.sched_type", {"cosine": "cosine", "linear": "linear", "wsd-sqrt": "sqrt"})
    decay_from = warmup_steps
    if decay == "sqrt":
        decay_from = max(warmup_steps, old["optim.stable_steps"])  # It is the step at which the decay begins.
    else:
        old.without_effect("only wsd-sqrt has a stable phase", "optim.stable_steps")
    old.set("run", steps=steps)
    old.set("optim", decay=decay, warmup_steps=warmup_steps, decay_steps=max(0, steps - decay_from))


def _diloco(old: Conversion) -> None:
    if old["diloco.inner_steps"] is None:
        old.without_effect("without diloco.inner_steps this is one plain island", "diloco.")
        return
    old.set("diloco", inner_steps=old["diloco.inner_steps"], min_islands=1, fragments=1, delay=0)
    old.set("diloco", outer="nesterov", outer_lr=old["diloco.outer_lr"], outer_momentum=0.9)
    old.set("diloco", codec=old.choice("diloco.compression", CODECS))
    old.note("Run this with `skerry local N`, or set diloco.store or diloco.coordinator.")


def convert(old: Conversion) -> None:
    model(old, "type_model", "name_model")
    old.set("data", batch_size=old["optim.batch_size"], micro_batch_size=old["train.micro_bs"])
    if data(old, "type_model"):
        tokenizer = _TOKENIZERS[old["type_model"]]
        old.set("data", tokenizer=tokenizer)
        old.note(f"zeroband's tokenizer, {tokenizer}, may need HF_TOKEN.")
    _optimizer(old)
    _schedule(old)
    _diloco(old)
    hardware(old, "train", "ac_ckpt")
    uses_wandb = old.choice("metric_logger_type", {"wandb": True, "dummy": False})
    saving_and_logging(old, "log_all_rank", uses_wandb)
    old.set("checkpoint", keep=old["ckpt.topk"], remote=old["ckpt.remote.path"])
    for reason, keys in _UNUSED.items():
        old.without_effect(reason, *keys)
    old.without_effect("Skerry reports to no such monitor", "monitor.")
