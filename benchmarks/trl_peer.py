"""TRL's SFTTrainer with PEFT, on the model and chat file of a Skerry config. Prints its speed and memory."""

import json
import sys
import tempfile
import time

import datasets
import peft
import torch
import trl
from harness import config_of

from skerry.parallel.device import compute_dtype, peak_mib

WARM_UP_STEPS = 3

config = config_of(json.loads(sys.argv[1]))
options = json.loads(sys.argv[2])
cpu = torch.device("cpu")
dtype = compute_dtype(config.compute, cpu)
starts = []
targets = []


class Timed(trl.SFTTrainer):
    def training_step(self, model, inputs, *arguments):
        starts.append(time.perf_counter())
        targets.append(int((inputs["labels"][:, 1:] >= 0).sum()))
        return super().training_step(model, inputs, *arguments)


with tempfile.TemporaryDirectory() as folder:
    fastest = {
        "max_steps": config.run.steps + 1,  # The start of this one ends the last that is timed.
        "max_length": config.data.seq_len,
        "per_device_train_batch_size": config.data.batch_size,
        "assistant_only_loss": True,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "model_init_kwargs": {"dtype": dtype},
        "bf16": dtype == torch.bfloat16,
        "logging_steps": 10**6,
        "save_strategy": "no",
    }
    Timed(
        config.model.name,
        trl.SFTConfig(folder, use_cpu=True, report_to=[], disable_tqdm=True, **fastest | options),
        train_dataset=datasets.Dataset.from_json(config.data.train, cache_dir=folder),
        peft_config=peft.LoraConfig(r=config.lora.rank, lora_alpha=32, target_modules="all-linear"),
    ).train()
speed = sum(targets[WARM_UP_STEPS:-1]) / (starts[-1] - starts[WARM_UP_STEPS])
print(json.dumps({"targets_per_s": speed, "peak_mib": peak_mib(cpu)}))
