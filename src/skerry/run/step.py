"""One step: accumulate, clip, check, update. And validation, which is the first of those without gradients."""

import gc
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from skerry.batch import Batch, StepBatches
from skerry.checkpoint.load.checkpoint import Checkpoint
from skerry.checkpoint.load.trained import TrainedModel
from skerry.config import Config
from skerry.metrics.observer import Observer
from skerry.models.build import Model
from skerry.models.filling import fill_rounded
from skerry.models.network import seed_of
from skerry.objectives.choice import objective_of, summed_loss
from skerry.objectives.likelihood import Likelihood
from skerry.objectives.objective import Sums
from skerry.optim.inner import Optimizer
from skerry.optim.merging import Merging
from skerry.parallel.crowding import Crowding
from skerry.parallel.device import is_out_of_memory
from skerry.parallel.parts import Part
from skerry.parallel.world import World
from skerry.run import loss_scale


class StepResult(NamedTuple):
    """Scalars on the device, the same on every rank."""

    loss: torch.Tensor
    grad_norm: torch.Tensor
    loss_if_finite: torch.Tensor
    """NaN if the step was skipped for its loss or its gradients."""
    measures: dict[str, torch.Tensor]
    """The objective's own."""

    @property
    def scalars(self) -> dict[str, torch.Tensor]:
        """Those that are logged."""
        return {"loss": self.loss, "grad_norm": self.grad_norm, **self.measures}


class Unchanged(RuntimeError):
    """A step has failed before it changed anything, and every rank knows. So the run can still be saved."""


class Overflowed(Unchanged):
    """`auto` has taken fp16, and the model's values pass its range whatever the loss scale."""


class _Pass(NamedTuple):
    """The forward and backward passes of a step. The scalars are the whole island's."""

    loss: torch.Tensor
    grad_norm: torch.Tensor
    measures: list[torch.Tensor]
    grads: dict[str, torch.Tensor]


class Stepper:
    """Every method that computes is collective."""

    def __init__(self, config: Config, model: Model, world: World, observer: Observer) -> None:
        self._config = config
        self._model = model
        self._world = world
        self._observer = observer
        self._objective = objective_of(config, model, world.device)
        self._likelihood = Likelihood(config, model, world.device)
        self.untrained_loss = self._objective.untrained
        self._optimizer = Optimizer(config.optim, model, world)
        # The tensors of whose gradient each tensor-parallel rank computes only a part.
        self._partial = [name for name in model.trained if world.tp.size > 1 and model.spec.sharding.tp_partial(name)]
        self._crowding = Crowding(world.device)
        self._loss_scale = loss_scale.LossScale(primary=world.rank == 0) if model.dtype == torch.float16 else None
        self._left_to_base: set[str] = set()  # The tensors that no checkpoint holds.

    def gradients(self, batches: StepBatches) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """This rank's part of the means in `Loss.sums`, and its shards of the trained tensors' gradients."""
        model = self._model
        section = self._observer.section
        network: Any = model.network
        terms = self._objective.terms(batches)
        to_mean = 1 / max(terms, 1)
        scale = self._loss_scale.value if self._loss_scale else to_mean
        total = torch.zeros(1 + len(self._objective.measures), device=self._world.device)
        model.begin_pass()
        with section("forward"):
            passes = self._objective.losses(batches.batches, terms / max(batches.targets, 1))
        for number, forward in enumerate(passes, 1):
            if model.sharded and model.keeps_gradients:
                network.set_requires_gradient_sync(number == len(passes))
            with section("forward"):
                objective, sums = forward()
                total += sums
            with section("backward"):
                (objective * scale).backward()
        grads = model.take_gradients()
        if self._partial:
            self._sum_over_tp([grads[name] for name in self._partial])
        if self._loss_scale:
            torch._foreach_mul_(list(grads.values()), to_mean / scale)
        return total * to_mean, grads

    def _sum_over_tp(self, grads: list[torch.Tensor]) -> None:
        """In place. They are small, so they travel in one collective."""
        summed = self._world.tp.sum(torch.cat([grad.flatten() for grad in grads]).to(self._world.device))
        for grad, values in zip(grads, summed.split([grad.numel() for grad in grads]), strict=True):
            grad.copy_(values.view_as(grad))

    def _pass(self, batches: StepBatches, step: int) -> _Pass:
        config = self._config
        if self._model.network.draws_random_numbers:
            torch.manual_seed(seed_of(config.run.seed, config.diloco.island, step, self._world.dp_rank))
        try:
            means, grads = self.gradients(batches)
        except RuntimeError as error:
            if is_out_of_memory(error) and self._world.size == 1:
                raise Unchanged(f"out of memory: {error}") from None
            raise
        with self._observer.section("optimizer"):
            loss, *measures, squares = self._over_the_island(means, grads)
            return _Pass(loss, squares.sqrt(), measures, grads)

    def _pass_in_fp16(self, batches: StepBatches, step: int, scale: loss_scale.LossScale) -> _Pass:
        """With a scale at which the gradients do not overflow. It waits for the device."""
        while True:
            found = self._pass(batches, step)
            loss, norm = torch.stack([found.loss, found.grad_norm]).tolist()
            if math.isfinite(loss + norm):
                scale.stepped(step + 1)
                return found
            if not (math.isfinite(loss) and scale.lower()):
                break
            del found  # There may be no room for two sets of gradients.
        if self._config.compute.precision == "auto":
            raise Overflowed
        return found

    def step(self, batches: StepBatches, lr: float, step: int, update: bool = True) -> StepResult:
        """`step` is the number of steps done. A step that is not finite makes no update, on every rank."""
        config = self._config
        scale = self._loss_scale
        with self._observer.watching(step + 1):
            found = self._pass_in_fp16(batches, step, scale) if scale else self._pass(batches, step)
        loss, norm, measures, grads = found
        with self._observer.section("optimizer"):
            finite = (loss + norm).isfinite()
            self._observer.gradients(grads, finite)
            divisor = (norm / config.optim.clip).clamp(min=1) if config.optim.clip else torch.ones_like(norm)
            skip = (~finite).float()
            if update:
                self._optimizer.step(grads, lr, torch.where(finite, divisor, 1), skip)
        if (step + 1) % config.compute.gc_every == 0:
            gc.collect()
        self._crowding.check()
        by_name = dict(zip(self._objective.measures, measures, strict=True))
        return StepResult(loss, norm, loss.masked_fill(~finite, torch.nan), by_name)

    def _over_the_island(self, means: torch.Tensor, grads: dict[str, torch.Tensor]) -> torch.Tensor:
        """The whole means, and then the gradients' squared norm. Each row and each weight counts once."""
        world = self._world
        counted = [grads[name] for name, part in self._model.trained.items() if part.primary]
        sums = torch.cat([means * world.speaks_for_its_rows, _sum_of_squares(counted).to(world.device)[None]])
        if world.size > 1:
            dist.all_reduce(sums)
        return sums

    def evaluate(self, batches: Iterable[Batch]) -> Sums:
        with self._observer.section("eval"):
            return summed_loss(self._model, self._objective, batches, self._world)

    def cross_entropy(self, batches: Iterable[Batch]) -> float:
        """The mean, whatever the run's objective."""
        with self._observer.section("eval"):
            return summed_loss(self._model, self._likelihood, batches, self._world).mean

    def state(self) -> dict[str, Part]:
        weights = self._model.parts | self._model.buffers
        saved = {f"model/{name}": part for name, part in weights.items() if name not in self._left_to_base}
        if self._loss_scale:
            saved[loss_scale.KEY] = self._loss_scale.part
        return saved | self._optimizer.state() | self._objective.state()

    def begin(
        self,
        saved: Checkpoint | None,
        global_weights: bool = False,
        first_weights: TrainedModel | None = None,
        leaves_frozen_to_base: bool = False,
    ) -> None:
        """Fills the model and the optimizer from a checkpoint, or else gives the model its first weights."""
        model = self._model
        seed = self._config.run.seed
        tensors = model.parts | model.buffers
        if leaves_frozen_to_base:
            self._left_to_base = model.parts.keys() - model.trained.keys()
        if saved:
            if self._left_to_base:
                model.spec.initialise(
                    {name: part for name, part in tensors.items() if name in self._left_to_base}, seed
                )
            state = self.state()
            if not saved.names(loss_scale.KEY):  # It was saved in another precision.
                state.pop(loss_scale.KEY, None)
            saved.fill(state)
            if global_weights and saved.manifest.sync.diloco is not None:
                saved.fill({saved.weights_key(name): part for name, part in model.trained.items()})
        elif first_weights is None:
            model.spec.initialise(tensors, seed)
        elif first_weights.spec.describe() == model.spec.describe():
            first_weights.fill(tensors)
        else:  # Its adapters are merged, and this run's start afresh.
            adapters = model.parts.keys() - model.spec.untuned.shapes().keys()
            if adapters:
                model.spec.initialise({name: model.parts[name] for name in adapters}, seed)
            base = {name: part for name, part in tensors.items() if name not in adapters}
            fill_rounded(model.spec, base, first_weights.fill_merged)
        if not saved:
            self._objective.begin()
        model.ready(self._world.device)

    def close(self) -> None:
        self._crowding.close()

    def allow_for(self, merging: Merging) -> None:
        self._optimizer.merging = merging

    def reset(self) -> None:
        """Forgets the optimizer's state, for weights that have been replaced."""
        self._optimizer.reset()


def _sum_of_squares(tensors: list[torch.Tensor]) -> torch.Tensor:
    if not tensors:
        return torch.zeros(())
    if tensors[0].device.type == "cpu":  # Several times faster there than a norm, and more exact.
        return torch.stack([torch.dot(tensor.flatten(), tensor.flatten()) for tensor in tensors]).sum()
    return torch.stack(torch._foreach_norm(tensors)).square().sum()
