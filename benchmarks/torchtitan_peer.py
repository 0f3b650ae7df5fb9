"""torchtitan 0.2.2, compiled, on the shape of a Skerry config and random rows. Prints its speed and memory."""

import dataclasses
import json
import os
import statistics
import sys
import tempfile
import time

import torch
from harness import config_of, free_address
from torchtitan.config import ConfigManager
from torchtitan.models import llama3
from torchtitan.protocols.train_spec import register_train_spec
from torchtitan.train import Trainer

from skerry.models.registry import model_spec
from skerry.parallel.device import peak_mib, synchronize

config = config_of(json.loads(sys.argv[1]))
spec, data = model_spec(config, None), config.data
rows = data.micro_batch_size or data.batch_size
shape = llama3.TransformerModelArgs(
    dim=spec.dim,
    n_layers=spec.layers,
    n_heads=spec.heads,
    n_kv_heads=spec.kv_heads,
    vocab_size=spec.vocab_size,
    rope_theta=spec.rope_theta,
    multiple_of=spec.ffn_dim,  # A tiny width, rounded up to this.
    ffn_dim_multiplier=0.1,
)


def batches(**_):
    while True:
        ids = torch.randint(spec.vocab_size, (rows, data.seq_len + 1))
        yield {"input": ids[:, :-1].contiguous()}, ids[:, 1:].contiguous()


own = {"model_args": {"own": shape}, "build_dataloader_fn": batches, "build_tokenizer_fn": None}
register_train_spec("own", dataclasses.replace(llama3.get_train_spec(), **own, state_dict_adapter=None))
host, port = free_address().split(":")
os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": host, "MASTER_PORT": port}
options = (
    f"--model.name own --model.flavor own --training.seq_len {data.seq_len} --training.local_batch_size {rows} "
    f"--training.global_batch_size {data.batch_size} --compile.enable --activation_checkpoint.mode none"
)
with tempfile.TemporaryDirectory() as folder:
    trainer = Trainer(ConfigManager().parse_args([*options.split(), "--job.dump_folder", folder]))
    assert sum(weight.numel() for weight in trainer.model_parts[0].parameters()) == spec.counts.parameters
    stream, rates = trainer.batch_generator(trainer.dataloader), []
    for _ in range(config.run.steps):
        started, trainer.step = time.perf_counter(), trainer.step + 1
        trainer.train_step(stream)
        synchronize(trainer.device)
        rates.append(data.batch_size * data.seq_len / (time.perf_counter() - started))
    torch.distributed.destroy_process_group()
print(json.dumps({"tokens_per_s": statistics.median(rates[2:]), "peak_mib": peak_mib(trainer.device)}))
