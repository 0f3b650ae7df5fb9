import tomllib

import numpy as np
import pytest

from skerry.cli import main
from skerry.config import Config
from skerry.convert import ezpz, zeroband, zeroband_main
from skerry.models.registry import model_spec
from tests.command import events, skerry
from tests.data.test_formats import packed_bits

OLD = """
model_name = "debugmodel"
wandb = false
run_name = "x"
[data]
dataset_name_or_paths = "a.bin,b.bin"
dataset_ratio = "90:10"
token_bit_size = 17
seq_length = 16
[train]
batch_size = 10
[train.lr_scheduler]
decay_type = "cosine"
num_warmup_steps = 1
num_decay_steps = 3
[hardware]
micro_batch_size = 5
act_ckpt = 2
torch_compile = false
"""


def converted(text):
    return Config(**tomllib.loads(text))


def test_zerobands_defaults_and_flags(tmp_path):
    (tmp_path / "old.toml").write_text(OLD)
    flags = (
        "--diloco.inner-steps 100 --diloco.delayed_update --no-wandb --train.batch_size=20 --diloco.compression uint8"
    )
    text = zeroband.convert([f"@{tmp_path}/old.toml", *flags.split(), "--ckpt.resume", "x\ny"])
    config = converted(text)
    assert (config.optim.name, config.optim.lr, config.optim.weight_decay, config.optim.decay) == (
        "adam",
        6e-4,
        0,
        "quarter_sine",
    )
    assert (config.run.steps, config.data.batch_size, config.parallel.reduce_dtype) == (4, 20, "bf16")
    diloco = config.diloco
    assert (diloco.outer, diloco.outer_lr, diloco.outer_momentum, diloco.codec, diloco.delay_rule) == (
        "sgd",
        1,
        0,
        "int8",
        "zeroband",
    )
    assert "run_name has no effect" in text
    assert "ckpt.resume has no effect" in text
    assert main(["convert", "zeroband", str(tmp_path / "old.toml"), "--data.seq_lenght", "4"]) == 2


def test_every_zeroband_key_changes_the_run_or_is_reported():
    base = ["--data.dataset_name_or_paths", "a.bin", "--diloco.inner_steps", "5"]
    special = {"model_name": "1B", "model_type": "llama2", "log_level": "DEBUG", "type": "adamw", "decay_type": "sqrt"}
    special |= {
        "compression": "uint8",
        "attn_fn": "math",
        "ccoip_host": "h:1",
        "dataset_ratio": "3",
        "interval": 7,
        "inner_steps": 7,
        "max_train_samples": 7,
    }
    plain = zeroband.convert(base)
    for prefix, keys in zeroband._DEFAULTS.items():
        for key, default in keys.items():
            other = {bool: not default, int: 7, float: 1e-4}.get(type(default), "other")
            assert zeroband.convert([*base, f"--{prefix}{key}", str(special.get(key, other))]) != plain, prefix + key


MAIN = """
name_model = "1B"
type_model = "llama2"
[train]
micro_bs = 4
ac_ckpt = true
[optim]
sched_type = "wsd-sqrt"
batch_size = 64
stable_steps = 7000
total_steps = 9000
z_loss = true
[data]
dataset_name_or_paths = "web,some/code:python"
dataset_ratio = "3:1"
val_dataset_name_or_paths = "held"
max_eval_samples = 10
reverse_data_files = true
[diloco]
inner_steps = 100
compression = "uint8"
"""


def test_a_run_of_zerobands_main_branch_converts_and_is_planned_with_no_network(tmp_path):
    (tmp_path / "old.toml").write_text(MAIN)
    (tmp_path / "new.toml").write_text(text := zeroband.convert([f"{tmp_path}/old.toml"]))
    config = converted(text)
    optim = config.optim
    assert (optim.name, optim.lr, optim.decay, optim.decay_steps, optim.z_loss) == ("adamw", 4e-4, "sqrt", 2000, 2e-4)
    sources = [(own.path, own.hf_config, own.weight) for own in config.data.sources("train")]
    assert sources == [("web", None, 3), ("some/code", "python", 1)]
    assert (config.data.tokenizer, config.data.val_tokens) == ("mistralai/Mistral-7B-v0.1", 10240)
    assert (config.diloco.outer_lr, config.diloco.outer_momentum, config.diloco.codec) == (0.7, 0.9, "int8")
    assert "data.reverse_data_files has no effect" in text
    assert main(["plan", str(tmp_path / "new.toml")]) == 0


def test_every_key_of_zerobands_main_branch_changes_the_run_or_is_reported():
    base = ["--train.micro_bs", "1", "--diloco.inner_steps", "5"]
    words = {"name_model": "1B", "type_model": "llama2", "log_level": "DEBUG", "metric_logger_type": "dummy"}
    words |= {"sched_type": "linear", "compression": "uint8", "attn_fn": "math"}
    words |= dict.fromkeys(["dataset_ratio", "interval", "topk", "inner_steps", "max_train_samples"], 7)
    plain = zeroband.convert(base)
    for prefix, keys in zeroband_main.DEFAULTS.items():
        for key in keys.keys() - {"type"}:
            other = {bool: not keys[key], int: 7, float: 1e-4}.get(type(keys[key]), "other")
            assert zeroband.convert([*base, f"--{prefix}{key}", str(words.get(key, other))]) != plain, prefix + key


def test_ezpz_keeps_its_data_and_its_switches():
    config = converted(ezpz.convert(["-p", "--no-with-stack", "--train-iters", "9", "--lora-rank", "4"], 2))
    assert (config.data.train, config.data.tokenizer) == (
        "eliplutchok/fineweb-small-sample",
        "meta-llama/llama-2-7b-hf",
    )
    assert (config.run.steps, config.run.epochs, config.lora.rank) == (9, 5, 4)
    assert (config.profile.torch, config.profile.with_stack, config.profile.with_flops) == (True, False, True)


def test_every_ezpz_flag_changes_the_run_or_is_reported():
    base = ["--dataset", "some/text", "--tokenizer_name", "t"]
    special = {
        "model": "xlarge",
        "reshard-after-forward": "never",
        "sharding-strategy": "no_shard",
        "loss-impl": "loss-parallel",
    }
    special |= {"activation-checkpoint": "full", "compile-mode": "max-autotune"}
    plain = ezpz.convert(base, None)
    for key, default in ezpz._DEFAULTS.items():
        value = [] if default is False else [special.get(key, "other" if key in ezpz._TEXTS else "8")]
        assert ezpz.convert([*base, f"--{key}", *value], None) != plain, key


def test_ezpzs_defaults_and_presets():
    spec = model_spec(config := converted(ezpz.convert([], 8)), None)
    assert (spec.dim, spec.layers, spec.heads, spec.kv_heads, spec.ffn_dim, spec.vocab_size) == (
        256,
        32,
        32,
        4,
        720,
        32000,
    )
    assert (config.parallel.tp, config.data.batch_size, config.optim.decay, config.compute.compile) == (
        2,
        4,
        "none",
        False,
    )
    config = converted(
        ezpz.convert(["python", "-m", "x", "--model", "AGPT_2B", "--n_layers=2", "--ac", "selective"], None)
    )
    assert (config.data.seq_len, model_spec(config, None).ffn_dim, config.model.layers) == (8192, 11008, 2)


@pytest.mark.slow
def test_both_convert_and_train(tmp_path):
    (tmp_path / "old.toml").write_text(OLD)
    for name in "ab":
        (tmp_path / f"{name}.bin").write_bytes(packed_bits(np.random.default_rng(0).integers(127990, 128010, 640), 17))
    (tmp_path / "z.toml").write_text(skerry("convert", "zeroband", "old.toml", cwd=tmp_path).stdout)
    skerry("train", "z.toml", "--run.dir", "z", "--model.dim", 32, "--model.layers", 2, cwd=tmp_path)
    assert events(tmp_path / "z", "step")[-1]["epochs"] == {"a.bin": 0.9, "b.bin": 0.1}
    flags = ["--model", "debug", "--tp", 2, "--dataset", "random", "--train-iters", 2, "--seq-len", 16, "--outdir", "e"]
    (tmp_path / "e.toml").write_text(skerry("convert", "ezpz", "--", *flags).stdout)
    skerry("train", "e.toml", cwd=tmp_path)
    assert events(tmp_path / "e", "ready")[0]["mesh"]["tp"] == len(events(tmp_path / "e", "step")) == 2
