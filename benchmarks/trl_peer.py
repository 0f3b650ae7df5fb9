"""One of TRL's trainers with PEFT, on the model and the file of a Skerry config. Prints its speed and memory."""

import json
import runpy
import sys
import tempfile
import time

import datasets
import peft
import torch
import trl
from harness import config_of

from skerry.config.objective import RewardName
from skerry.parallel.device import compute_dtype, peak_mib

config = config_of(json.loads(sys.argv[1]))
options = json.loads(sys.argv[2])
warm_up_steps = int(sys.argv[3])
objective = config.objective
cpu = torch.device("cpu")
dtype = compute_dtype(config.compute, cpu)
starts = []
counts = []


class Timed:
    def training_step(self, model, inputs, *arguments):
        starts.append(time.perf_counter())
        counts.append(int(self.count(inputs)))
        if len(starts) <= config.run.steps:
            return super().training_step(model, inputs, *arguments)
        # The start of this step ends the last that is timed.
        speed = sum(counts[warm_up_steps:-1]) / (starts[-1] - starts[warm_up_steps])
        print(json.dumps({"speed": speed, "peak_mib": peak_mib(cpu)}))
        sys.exit()


class Sft(Timed, trl.SFTTrainer):
    def count(self, inputs):
        return (inputs["labels"][:, 1:] >= 0).sum()


class Dpo(Timed, trl.DPOTrainer):
    def count(self, inputs):
        return inputs["completion_mask"].sum()


class Grpo(Timed, trl.GRPOTrainer):
    def count(self, inputs):
        return len(inputs)


fastest = {
    "max_steps": config.run.steps + 1,
    "per_device_train_batch_size": config.data.batch_size,
    "gradient_checkpointing": False,
    "optim": "adamw_torch_fused",
    "model_init_kwargs": {"dtype": dtype},
    "bf16": dtype == torch.bfloat16,
    "logging_steps": 10**6,
    "save_strategy": "no",
}
further = {}
if objective.name == "grpo":
    trainer, settings = Grpo, trl.GRPOConfig
    fastest |= {"num_generations": objective.group_size, "max_completion_length": objective.max_tokens}
    fastest["per_device_train_batch_size"] *= objective.group_size
    names = map(RewardName.of, objective.rewards)
    further["reward_funcs"] = [runpy.run_path(name.file)[name.function] for name in names]
elif objective.name == "dpo":
    trainer, settings = Dpo, trl.DPOConfig
    fastest |= {"max_length": config.data.seq_len}
else:
    trainer, settings = Sft, trl.SFTConfig
    fastest |= {"max_length": config.data.seq_len, "assistant_only_loss": True}

with tempfile.TemporaryDirectory() as folder:
    trainer(
        config.model.name,
        args=settings(folder, use_cpu=True, report_to=[], disable_tqdm=True, **fastest | options),
        train_dataset=datasets.Dataset.from_json(config.data.train, cache_dir=folder),
        peft_config=peft.LoraConfig(r=config.lora.rank, lora_alpha=32, target_modules="all-linear"),
        **further,
    ).train()
