"""From `objective.name` to an objective, and its loss on batches that are not trained on."""

from collections.abc import Callable, Iterable

import torch

from skerry.batch import Batch
from skerry.config import Config
from skerry.models.build import Model
from skerry.objectives.dpo import Dpo
from skerry.objectives.grpo import Grpo
from skerry.objectives.likelihood import Likelihood
from skerry.objectives.objective import Objective, Sums
from skerry.parallel.world import World

_KINDS: dict[str, Callable[[Config, Model, torch.device], Objective]] = {
    "likelihood": Likelihood,
    "dpo": Dpo,
    "grpo": Grpo,
}


def objective_of(config: Config, model: Model, device: torch.device) -> Objective:
    return _KINDS[config.objective.name or "likelihood"](config, model, device)


@torch.no_grad()
def summed_loss(model: Model, objective: Objective, batches: Iterable[Batch], world: World) -> Sums:
    """Collective."""
    model.network.eval()
    rows = []
    for batch in batches:
        model.begin_pass()
        sums = torch.stack([loss().sums for loss in objective.losses([batch], terms_a_target=0)]).sum(0)
        rows.append(torch.cat([objective.terms_in(batch)[None], sums]))
    model.network.train()
    model.reshard()
    own = torch.stack(rows).cpu().double().sum(0) * world.speaks_for_its_rows
    terms, loss, *measures = map(sum, zip(*world.host.gather(own.tolist()), strict=True))
    return Sums(loss, round(terms), dict(zip(objective.measures, measures, strict=True)))
