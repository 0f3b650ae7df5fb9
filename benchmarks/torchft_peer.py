"""One replica of torchft's own DiLoCo, around Skerry's step. Prints tokens/s over whole rounds after the first."""

import json
import os
import sys
import time
from datetime import timedelta

import numpy as np
import torch
from harness import config_of
from torchft import Manager, ProcessGroupGloo
from torchft.local_sgd import DiLoCo

from skerry.data.sampling.loader import open_data
from skerry.data.sources.inputs import Inputs
from skerry.metrics.observer import Observer
from skerry.models.build import build_model
from skerry.models.registry import model_spec
from skerry.parallel.world import open_world
from skerry.run.step import Stepper

settings, host, lighthouse, rounds = json.loads(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4])
os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
config, patient = config_of(settings), timedelta(seconds=300)
with open_world(config) as world:
    spec = model_spec(config, (inputs := Inputs(config)).vocab_size)
    data, model = open_data(config, world, inputs, spec.vocab_size, {}), build_model(config, spec, world)
    (stepper := Stepper(config, model, world, Observer(config, world))).begin(None)
    core, store = model.network.core, torch.distributed.TCPStore(host, 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        ProcessGroupGloo(patient), core.load_state_dict, core.state_dict, 2, use_async_quorum=False, timeout=patient,
        rank=0, world_size=1, store_addr=host, store_port=store.port, lighthouse_addr=lighthouse,
        replica_id=host, hostname=host, init_sync=False,
    )  # fmt: skip
    # DiLoCo hangs its work on an optimizer's step. This one has no gradients, so it does nothing else.
    hook, outer = (torch.optim.SGD(core.parameters(), 1.0) for _ in range(2))
    inner, ends = config.diloco.inner_steps, []
    with DiLoCo(manager, [core], hook, outer, inner, pin_memory=False, use_bucketization=True):
        for step in range(1, rounds * inner + 1):
            stepper.step(batches := data.batches(np.arange(config.data.batch_size) + step), 1e-3, step)
            hook.step()
            ends += [time.perf_counter()] * (step % inner == 0)
print(json.dumps((rounds - 1) * inner * batches.tokens / (ends[-1] - ends[0])), flush=True)
os._exit(0)
