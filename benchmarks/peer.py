"""A plain `transformers` training loop on the model and rows of a Skerry config. Prints its speed and memory."""

import json
import statistics
import sys
import time

import numpy as np
import torch
from harness import config_of
from transformers import AutoConfig, AutoModelForCausalLM

from skerry.data.sampling.loader import open_data
from skerry.data.sources.inputs import Inputs
from skerry.models.registry import model_spec
from skerry.parallel.device import available, peak_mib
from skerry.parallel.world import World

config = config_of(json.loads(sys.argv[1]))
device, inputs = torch.device(available(config.compute.device)[0]), Inputs(config)
spec = model_spec(config, inputs.vocab_size)
data = open_data(config, World(device=device), inputs, spec.vocab_size, {})
with device:
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**spec.files.hf_config()))
optimizer = torch.optim.AdamW(model.parameters(), config.optim.lr, (0.9, 0.95), weight_decay=0.1, fused=True)
forward = model
if config.compute.compile and device.type == "cpu":
    forward = torch.compile(model)
elif config.compute.compile:  # One layer's graph serves them all, which saves minutes on a large model.
    for layer in model.model.layers:
        layer.compile()
    model.loss_function = torch.compile(model.loss_function)
rates, rows = [], config.data.batch_size
for step in range(config.run.steps):
    started = time.perf_counter()
    for batch in (batches := data.batches(np.arange(rows) + rows * step)):
        # Positions that start again are how transformers is told to keep documents apart.
        apart = {"position_ids": batch.positions} if config.data.doc_mask else {}
        with torch.autocast(device.type, torch.bfloat16, enabled=config.compute.precision == "bf16"):
            loss = forward(batch.inputs, labels=batch.inputs, shift_labels=batch.targets, use_cache=False, **apart).loss
        (loss / len(batches.batches)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    rates.append(batches.tokens / (time.perf_counter() - started))
print(json.dumps({"tokens_per_s": statistics.median(rates[2:]), "peak_mib": peak_mib(device)}))
