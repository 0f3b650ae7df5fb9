"""Ideas for closing the gap in loss, tried on a plain one-process DiLoCo before they go into Skerry.

It has Skerry's model, data and codec, and optimizers of its own. A run takes about six minutes of one core, and is
kept in --out. Give a recipe as its differences from `Recipe`, as in `islands=1,beta2=0.987`.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from harness import LOSS_WORKLOAD, MIXTURE, config_of, corpus_settings, show

from skerry.data.sampling.loader import open_data
from skerry.data.sources.inputs import Inputs
from skerry.diloco.merge.codecs.entropy import Entropy
from skerry.diloco.merge.updates import encode_update
from skerry.metrics.observer import Observer
from skerry.models.build import build_model, compilation_for
from skerry.models.registry import model_spec
from skerry.optim.newton_schulz import orthogonalise
from skerry.optim.schedule import lr_at
from skerry.parallel.world import World
from skerry.run.step import Stepper

DELAY = 2
ROUND = 20
WORKLOADS = {
    "loss": LOSS_WORKLOAD,
    "mixture": LOSS_WORKLOAD | MIXTURE,
    # The same tokens, in four times the rounds.
    "long": LOSS_WORKLOAD
    | {
        "data.seq_len": 64,
        "data.batch_size": 16,
        "run.steps": 2880,
        "optim.lr": 3e-3,
        "optim.warmup_steps": 160,
        "optim.decay_steps": 1152,
    },
}


@dataclass(frozen=True)
class Recipe:
    workload: str = "loss"
    islands: int = 4
    inner: str = "muon"
    """Or `soap`."""
    lr_scale: float = 1.0
    momentum: float = 0.9
    beta1: float = 0.9
    beta2: float = 0.95
    weight_decay: float = 0.1
    cautious: int = 0
    """Decay only the weights that the update shrinks too."""
    outer_lr: float = 0.9
    outer_momentum: float = 0.5
    embedding: float = 2.0
    head: float = 1.0
    """Both multiply the outer rate, or on one island the inner one."""
    rescale: int = 0
    """Keep the outer momentum in units of a round's summed inner rate."""
    growing: int = 0
    """As many rounds, from half the usual length to one and a half times it."""
    iso: int = 0
    """IsoLoCo for the hidden matrices, at its own outer rate and momentum of 1.8 and 0.8."""
    coarseness: float = 2.0
    by_load: int = 0
    """Weigh each island's update of an expert by the tokens that the expert saw there."""
    unlike: int = 0
    """Every other island trains on the built-in Python source. The loss is the mean of the two kinds'."""

    @classmethod
    def of(cls, text):
        pairs = [pair.split("=") for pair in text.split(",") if pair != "default"]
        return cls(**{key: type(getattr(cls, key))(value) for key, value in pairs})


class Adam:
    def __init__(self, like, recipe):
        self.recipe = recipe
        self.first = torch.zeros_like(like)
        self.second = torch.zeros_like(like)

    def direction(self, grad, count):
        beta1, beta2 = self.recipe.beta1, self.recipe.beta2
        self.first.lerp_(grad, 1 - beta1)
        self.second.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        spread = self.second.div(1 - beta2**count).sqrt_().add_(1e-8)
        return torch.div(self.first, spread, out=spread).div_(1 - beta1**count)


class Muon:
    def __init__(self, like, recipe, matrix):
        self.matrix = matrix
        self.beta = recipe.momentum
        self.momentum = torch.zeros_like(like)

    def direction(self, grad, count):
        self.momentum.mul_(self.beta).add_(grad)
        ahead = grad.add(self.momentum, alpha=self.beta)
        return orthogonalise(ahead.view(-1, *self.matrix), 5, 0.2 * max(self.matrix) ** 0.5, torch.float32).view_as(
            grad
        )


class Soap(Adam):
    """Adam in the eigenbases of the gradient's two Gram matrices."""

    def __init__(self, like, recipe, matrix):
        super().__init__(like, recipe)
        self.grams = [torch.zeros(side, side) for side in matrix]
        self.bases = [torch.eye(side) for side in matrix]

    def direction(self, grad, count):
        left, right = self.bases
        direction = left @ super().direction(left.T @ grad @ right, count) @ right.T
        for gram, side in zip(self.grams, (grad, grad.T), strict=True):
            gram.lerp_(side @ side.T, 1 - self.recipe.beta2)
        if count % 10 == 1:
            self.bases = [torch.linalg.eigh(gram).eigenvectors for gram in self.grams]
            to_left, to_right = self.bases[0].T @ left, right.T @ self.bases[1]
            self.first = to_left @ self.first @ to_right
            self.second = to_left.square() @ self.second @ to_right.square()
        return direction


def round_ends(recipe, steps):
    rounds = steps // ROUND
    lengths = np.linspace(0.5, 1.5, rounds) if recipe.growing else np.ones(rounds)
    return set(np.rint(ROUND * lengths.cumsum()).astype(int).tolist())


class Run:
    def __init__(self, recipe, settings):
        self.recipe = recipe
        self.config = config = config_of(settings | {"data.batch_size": settings["data.batch_size"] // recipe.islands})
        world, inputs = World(), Inputs(config)
        spec = model_spec(config, inputs.vocab_size)
        kinds = [config, config.replace(data={"train": "builtin", "val": "builtin"})] if recipe.unlike else [config]
        self.data = [open_data(own, world, Inputs(own), spec.vocab_size, {}) for own in kinds]
        model = build_model(config, spec, world, compilation_for(config, spec, world, config.run.steps))
        self.stepper = Stepper(config, model, world, Observer(config, world))
        self.stepper.begin(None)
        self.live = {name: part.tensor for name, part in model.trained.items()}
        self.spec = spec
        self.balancer = model.network.balancer
        self.loads = torch.zeros(recipe.islands, spec.layers, spec.experts)
        matrices = {name: spec.matrices(name, own.shape) for name, own in self.live.items()}
        self.hidden = {name: boxes[0].shape[-2:] for name, boxes in matrices.items() if boxes}
        self.scales = {spec.embedding: recipe.embedding, spec.head: recipe.head}

        inner = {"muon": Muon, "soap": Soap}[recipe.inner]
        self.shared = {name: own.clone() for name, own in self.live.items()}
        self.outer_momenta = {name: torch.zeros_like(own) for name, own in self.live.items()}
        self.islands = [{name: own.clone() for name, own in self.live.items()} for _ in range(recipe.islands)]
        self.optimizers = [
            {
                name: inner(own, recipe, self.hidden[name]) if name in self.hidden else Adam(own, recipe)
                for name, own in self.live.items()
            }
            for _ in self.islands
        ]

    def load(self, weights):
        for name, own in self.live.items():
            own.copy_(weights[name])

    def inner_step(self, island, step, lr):
        recipe, batch = self.recipe, self.config.data.batch_size
        self.load(self.islands[island])
        _, grads = self.stepper.gradients(
            self.data[island % len(self.data)].batches(np.arange(batch) + (step * recipe.islands + island) * batch)
        )
        if self.balancer:
            self.loads[island] += self.balancer.take_load()
        norm = torch.stack([grad.flatten() @ grad.flatten() for grad in grads.values()]).sum().sqrt()
        for name, weight in self.islands[island].items():
            direction = self.optimizers[island][name].direction(grads[name].div_(norm.clamp(min=1)), step + 1)
            if weight.ndim > 1:
                direction.add_(
                    weight * (direction * weight > 0) if recipe.cautious else weight, alpha=recipe.weight_decay
                )
            weight.sub_(direction, alpha=lr * self.scales.get(name, 1) if recipe.islands == 1 else lr)

    def sent(self, name, weight):
        codec = Entropy(self.recipe.coarseness)
        payload = encode_update(codec, self.shared[name].numpy().ravel(), weight.numpy().ravel(), None).payload
        return torch.from_numpy(codec.reader(payload, weight.numel())(0, weight.numel())).view_as(weight)

    def outer_step(self, name, lr_ratio):
        """Returns the change for each island to land."""
        recipe = self.recipe
        lr, momentum = recipe.outer_lr * self.scales.get(name, 1), recipe.outer_momentum
        updates = [self.sent(name, island[name]) for island in self.islands]
        mean = torch.stack(updates).mean(0)
        if recipe.by_load and self.spec.is_of_experts(name):
            loads = self.loads[:, self.spec.layer_of(name)] + 1
            mean = torch.einsum("ie,ierc->erc", loads / loads.sum(0), torch.stack(updates))
        if recipe.iso and name in self.hidden:
            left, values, right = torch.linalg.svd(mean, full_matrices=False)
            mean, lr, momentum = values.mean() * left @ right, 1.8, 0.8
        moment = self.outer_momenta[name].mul_(momentum * (lr_ratio if recipe.rescale else 1)).add_(mean)
        move = lr * (mean + momentum * moment)
        self.shared[name] -= move
        return [update - move for update in updates]

    def loss(self):
        optim, steps = self.config.optim, self.config.run.steps
        peak = optim.lr * self.recipe.lr_scale
        ends = round_ends(self.recipe, steps) if self.recipe.islands > 1 else set()
        summed_rates, landings = [1e30, 0.0], {}
        for step in range(steps):
            lr = lr_at(peak, 0.0, step, steps, optim.warmup_steps, optim.decay_steps, "linear")
            summed_rates[-1] += lr
            for island in range(self.recipe.islands):
                self.inner_step(island, step, lr)
            for name, changes in landings.pop(step, {}).items():
                for island, change in zip(self.islands, changes, strict=True):
                    island[name] += change
            if step + 1 in ends:
                ratio = summed_rates[-1] / summed_rates[-2]
                landings[step + DELAY] = {name: self.outer_step(name, ratio) for name in self.shared}
                summed_rates.append(0.0)
                self.loads.zero_()
        self.load(self.shared if ends else self.islands[0])
        losses = []
        for data in self.data:
            total, targets = self.stepper.evaluate(data.val_batches())
            losses.append(total / targets)
            data.close()
        return sum(losses) / len(losses)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--out", type=Path, default=Path("runs/recipes"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    args.out.mkdir(parents=True, exist_ok=True)
    for text in args.recipes:
        recipe = Recipe.of(text)
        for seed in args.seeds:
            if not (path := args.out / f"{text}@{seed}.json").exists():
                own = {"run.seed": seed, "compute.compile": True}
                run = Run(recipe, WORKLOADS[recipe.workload] | corpus_settings(args.corpus) | own)
                path.write_text(json.dumps(run.loss()))
    paths = sorted(args.out.glob("*.json"))
    show(
        [
            ["recipe", "seed", "loss"],
            *([*path.stem.split("@"), f"{json.loads(path.read_text()):.4f}"] for path in paths),
        ]
    )


if __name__ == "__main__":
    main()
