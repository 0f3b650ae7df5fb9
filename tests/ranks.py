"""Tiny runs inside the test's own process, and running a function on several ranks."""

import multiprocessing
import tempfile
import traceback
from contextlib import contextmanager
from types import SimpleNamespace

import torch
import torch.distributed as dist

from benchmarks.harness import config_of
from skerry.data.sampling.loader import open_data
from skerry.data.sources.inputs import Inputs
from skerry.metrics.observer import Observer
from skerry.models.build import build_model
from skerry.models.registry import model_spec
from skerry.parallel.mesh import Box
from skerry.parallel.parts import Part
from skerry.parallel.world import World, open_world
from skerry.run.step import Stepper
from tests.command import TINY

CONTEXT = multiprocessing.get_context("forkserver")
# What each of hundreds of forked ranks and islands would otherwise import by itself.
CONTEXT.set_forkserver_preload(
    [
        "tests.conftest",
        *("skerry.run.loop", "skerry.run.start", "skerry.report.page", "skerry.cli.train", "skerry.cli.join"),
        *("skerry.diloco.sync", "skerry.diloco.transport.server", "obstore", "cryptography.x509"),
        *("torch.distributed.fsdp", "torch._dynamo", "pytest", "hypothesis.stateful"),
        # In torch 2.11 this import starts CUDA, which a forked process then cannot use.
        *(() if torch.version.cuda else ("torch._inductor.compile_fx",)),
    ]
)


def configure(*layers):
    return config_of({key: value for layer in (TINY, *layers) for key, value in layer.items()})


@contextmanager
def assembled(config, world=None, initialised=True):
    """The parts of a run, as the loop builds them. Where no value matters, the weights need not be `initialised`."""
    world, inputs = world or World(), Inputs(config)
    spec = model_spec(config, inputs.vocab_size)
    data = open_data(config, world, inputs, spec.vocab_size, {})
    config = data.config
    model = build_model(config, spec, world)
    for part in model.parts.values():
        part.tensor.fill_(float("nan") if part.tensor.is_floating_point() else 255)
    stepper = Stepper(config, model, world, Observer(config, world))
    if not initialised:
        spec.initialise = lambda parts, seed: None
    stepper.begin(None)
    try:
        yield SimpleNamespace(config=config, model=model, data=data, stepper=stepper, spec=spec, world=world)
    finally:
        stepper.close()
        data.close()


def joined(ranks):
    """Whole tensors from each rank's Parts. Every copy of a box must be the same."""
    wholes = {}
    for name, first in ranks[0].items():
        whole = Part.whole(torch.full(first.shape, float("nan")))
        for parts in ranks:
            whole.fill_from(parts[name].tensor, parts[name].box)
        for parts in ranks:
            assert torch.equal(whole.tensor[parts[name].box.within(Box.whole(first.shape))], parts[name].tensor), name
        wholes[name] = whole.tensor
    return wholes


def assert_close(found, expected, relative):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        error = (found[name] - tensor).norm() / tensor.norm().clamp(min=1e-12)
        assert error <= relative, f"{name} is off by {error:.2e}"


def _rank(function, arguments, rank, size, folder):
    def world_for(config, stores=iter(range(1000))):  # noqa: B008
        return open_world(config, rank, size, rank, size, dist.FileStore(f"{folder}/store-{next(stores)}", size))

    try:
        outcome = function(world_for, *arguments), None
    except BaseException:
        outcome = None, traceback.format_exc()
    torch.save(outcome, f"{folder}/{rank}")


def on_ranks(size, function, *arguments):
    """Calls `function(world_for, *arguments)` on each rank. `world_for(config)` opens a world, any number of times."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [CONTEXT.Process(target=_rank, args=(function, arguments, n, size, folder)) for n in range(size)]
        try:
            for process in ranks:
                process.start()
            multiprocessing.connection.wait([process.sentinel for process in ranks], 500)
            for process in ranks:
                process.join(30)
        finally:
            for process in ranks:
                process.kill()
        outcomes = [torch.load(f"{folder}/{n}", weights_only=False) for n, p in enumerate(ranks) if p.exitcode == 0]
    errors = [error for _, error in outcomes if error]
    assert not errors, "\n".join(errors)
    assert len(outcomes) == size, [process.exitcode for process in ranks]
    return [result for result, _ in outcomes]
