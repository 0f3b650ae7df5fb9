"""Ideas for closing the gap in loss, tried on a plain one-process DiLoCo before they go into Skerry.

It has a Llama of its own, of width 64 in bf16, so that a run takes about 20 seconds of one core. Each result is kept in
--out. Give a recipe as its differences from `Recipe`, as in `islands=1,beta2=0.987`.
"""

import argparse
import gzip
import json
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from harness import show
from tokenizers import Tokenizer

from skerry.optim.newton_schulz import orthogonalise

DIM, LAYERS, FFN, HEAD_DIM, VOCAB = 64, 2, 192, 32, 2048
MICRO_BATCH = 8
HIDDEN = ("attention", "mlp")


@dataclass(frozen=True)
class Recipe:
    steps: int = 720
    batch: int = 32
    """Of all the islands together."""
    seq_len: int = 64
    lr: float = 8e-3
    islands: int = 4
    """With 1 it is a plain run, with no merges."""
    inner: str = "muon"
    """Or `adam`."""
    momentum: float = 0.8
    beta1: float = 0.6
    beta2: float = 0.999
    weight_decay: float = 0.02
    round: int = 5
    delay: int = 0
    outer_lr: float = 1.1
    outer_momentum: float = 0.6
    embedding_scale: float = 2.0
    vector_scale: float = 0.36
    """Of the norms' outer step. With the settings above, they move as far as the mean does."""
    coarseness: float = 2.0
    """With 0, updates are sent as they are."""
    all_reduce: str = ""
    """`hidden` or `other`. Those tensors get the mean gradient at every step, which shows what the rest cost."""

    @classmethod
    def of(cls, text):
        pairs = [pair.split("=") for pair in text.split(",") if pair != "default"]
        return cls(**{key: type(getattr(cls, key))(value) for key, value in pairs})


def rows_of(corpus, role, seq_len):
    tokenizer = Tokenizer.from_file(str(corpus / "tokenizer/tokenizer.json"))
    texts = []
    for path in sorted(corpus.glob(f"{role}*.jsonl.gz")):
        with gzip.open(path, "rt") as file:
            texts += [json.loads(line)["text"] for line in file]
    ids = torch.tensor([id for own in tokenizer.encode_batch(texts) for id in [*own.ids, 0]])
    return ids.unfold(0, seq_len + 1, seq_len)


def first_weights(generator):
    """All the matrices of one shape are one stack."""
    shapes = {"attention": (4 * LAYERS, DIM, DIM), "mlp": (3 * LAYERS, FFN, DIM)}
    shapes |= {"embedding": (VOCAB, DIM), "head": (VOCAB, DIM)}
    weights = {name: 0.02 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    weights["attention"][3::4] /= (2 * LAYERS) ** 0.5
    weights["mlp"][2::3] /= (2 * LAYERS) ** 0.5
    return weights | {"norms": torch.ones(2 * LAYERS + 1, DIM)}


def normed(x, gain):
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5) * gain).bfloat16()


def rotated(x):
    half = HEAD_DIM // 2
    angles = (torch.arange(x.shape[-2])[:, None] * 1e4 ** (-torch.arange(half) / half)).repeat(1, 2)
    return (x * angles.cos() + torch.cat([-x[..., half:], x[..., :half]], -1) * angles.sin()).bfloat16()


@torch.compile(dynamic=False)
def loss_of(weights, rows):
    count, seq_len = len(rows), rows.shape[1] - 1
    x = weights["embedding"][rows[:, :-1].flatten()]
    future = torch.full((seq_len, seq_len), -1e9).triu(1)
    attention = weights["attention"].bfloat16().view(LAYERS, 4 * DIM, DIM)
    mlp = weights["mlp"].bfloat16().view(LAYERS, 3 * FFN, DIM)
    for layer in range(LAYERS):
        qkv, out = attention[layer].split([3 * DIM, DIM])
        gate_and_up, down = mlp[layer].split([2 * FFN, FFN])
        heads = (normed(x, weights["norms"][2 * layer]) @ qkv.T).view(count, seq_len, 3, -1, HEAD_DIM)
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        scores = (rotated(query) @ rotated(key).mT).float() * HEAD_DIM**-0.5 + future
        x = x + (scores.softmax(-1).bfloat16() @ value).transpose(1, 2).reshape(-1, DIM) @ out.T
        gate, up = (normed(x, weights["norms"][2 * layer + 1]) @ gate_and_up.T).chunk(2, -1)
        x = x + (F.silu(gate) * up) @ down
    logits = (normed(x, weights["norms"][-1]) @ weights["head"].bfloat16().T).float()
    is_target = torch.arange(VOCAB) == rows[:, 1:].reshape(-1, 1)
    return (logits.logsumexp(-1) - (logits * is_target).sum(-1)).mean()


def gradients(weights, rows):
    live = {name: own.detach().requires_grad_() for name, own in weights.items()}
    for part in rows.split(MICRO_BATCH):
        (loss_of(live, part) * len(part) / len(rows)).backward()
    return {name: own.grad for name, own in live.items()}


def quantised(update, coarseness):
    """As `entropy` rounds it. Also returns the bits that an ideal code would take."""
    blocks = update.reshape(-1, 128)
    rms = blocks.square().mean(1, keepdim=True).sqrt()
    step = torch.minimum(coarseness * rms, 1.5 * blocks.abs().amax(1, keepdim=True)).clamp(min=1e-12)
    step = torch.exp2(torch.round(4 * step.log2()) / 4)
    codes = (blocks / step).round().clamp(-7, 7)
    counts = torch.bincount((codes.flatten() + 7).long())
    bits = -torch.xlogy(counts, counts / counts.sum()).sum() / torch.tensor(2.0).log() + 8 * len(blocks)
    return (codes * step).view_as(update), bits.item()


class Island:
    def __init__(self, weights, recipe):
        self.recipe = recipe
        self.weights = {name: own.clone() for name, own in weights.items()}
        self.first = {name: torch.zeros_like(own) for name, own in weights.items()}
        self.second = {name: torch.zeros_like(own) for name, own in weights.items()}

    def step(self, grads, lr, count):
        recipe = self.recipe
        norm = torch.stack([grad.flatten() @ grad.flatten() for grad in grads.values()]).sum().sqrt()
        for name, weight in self.weights.items():
            grad = grads[name] / norm.clamp(min=1)
            first, second = self.first[name], self.second[name]
            if name in HIDDEN and recipe.inner == "muon":
                ahead = grad.add_(first.mul_(recipe.momentum).add_(grad), alpha=recipe.momentum)
                direction = orthogonalise(ahead, 5, 0.2 * max(weight.shape[1:]) ** 0.5, torch.bfloat16)
            else:
                first.lerp_(grad, 1 - recipe.beta1)
                second.lerp_(grad.square_(), 1 - recipe.beta2)
                spread = (second / (1 - recipe.beta2**count)).sqrt_().add_(1e-8)
                direction = first / spread.mul_(1 - recipe.beta1**count)
            weight.mul_(1 - lr * recipe.weight_decay * (name != "norms")).sub_(direction, alpha=lr)


class Merger:
    def __init__(self, weights, recipe):
        self.recipe = recipe
        self.weights = weights
        self.momenta = {name: torch.zeros_like(own) for name, own in weights.items()}
        self.bits = 0.0
        """Sent by all the islands."""

    def merge(self, islands, rescale):
        """Takes the outer step, and returns what each island is to add to each tensor."""
        recipe = self.recipe
        changes = {}
        for name, shared in self.weights.items():
            updates = [shared - island.weights[name] for island in islands]
            if recipe.coarseness and name != "norms":
                updates, bits = zip(*(quantised(update, recipe.coarseness) for update in updates), strict=True)
                self.bits += sum(bits)
            mean = sum(updates) / len(updates)
            moment = self.momenta[name].mul_(recipe.outer_momentum * rescale).add_(mean)
            lr = recipe.outer_lr * {"embedding": recipe.embedding_scale, "norms": recipe.vector_scale}.get(name, 1)
            move = lr * (mean + recipe.outer_momentum * moment)
            shared -= move
            changes[name] = [update - move for update in updates]
        return changes


def run(recipe, corpus, seed):
    """The validation loss, and how many times fewer bytes than an all-reduce it sends."""
    train, val = (rows_of(corpus, role, recipe.seq_len) for role in ("train", "val"))
    generator = torch.Generator().manual_seed(seed)
    epochs = 2 * recipe.steps * recipe.batch // len(train) + 1
    order = torch.cat([torch.randperm(len(train), generator=generator) for _ in range(epochs)])
    merger = Merger(first_weights(generator), recipe)
    islands = [Island(merger.weights, recipe) for _ in range(recipe.islands)]
    warmup, decay = round(recipe.steps / 18), round(0.4 * recipe.steps)
    summed_lrs, landings = [0.0], {}

    def land(step):
        for name, changes in landings.pop(step, {}).items():
            for island, change in zip(islands, changes, strict=True):
                island.weights[name] += change

    for step in range(1, recipe.steps + 1):
        lr = recipe.lr * min(1, step / warmup, (recipe.steps - step + 1) / decay)
        summed_lrs[-1] += lr
        batches = train[order[(step - 1) * recipe.batch : step * recipe.batch]].chunk(recipe.islands)
        grads = [gradients(island.weights, rows) for island, rows in zip(islands, batches, strict=True)]
        reduced = [name for name in merger.weights if recipe.all_reduce == ("hidden" if name in HIDDEN else "other")]
        means = {name: sum(own[name] for own in grads) / len(grads) for name in reduced}
        for island, own in zip(islands, grads, strict=True):
            island.step(own | means, lr, step)
        land(step)
        if recipe.islands > 1 and (step % recipe.round == 0 or step == recipe.steps):
            land(next(iter(landings), None))
            rescale = min(3, summed_lrs[-1] / summed_lrs[-2]) if len(summed_lrs) > 1 else 1
            landings[step + recipe.delay] = merger.merge(islands, rescale)
            summed_lrs.append(0.0)
            land(step)

    final = merger.weights if recipe.islands > 1 else islands[0].weights
    with torch.no_grad():
        losses = [loss_of(final, rows) for rows in val.split(MICRO_BATCH) if len(rows) == MICRO_BATCH]
    all_reduce_bits = 24 * recipe.steps * recipe.islands * sum(own.numel() for own in final.values())
    return torch.stack(losses).mean().item(), all_reduce_bits / merger.bits if merger.bits else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--out", type=Path, default=Path("runs/recipes"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch._dynamo.config.recompile_limit = 64
    args.out.mkdir(parents=True, exist_ok=True)
    for text in args.recipes:
        for seed in args.seeds:
            if not (path := args.out / f"{text}@{seed}.json").exists():
                path.write_text(json.dumps(run(Recipe.of(text), args.corpus, seed)))
    rows = [["recipe", "seed", "loss", "times fewer bytes"]]
    for path in sorted(args.out.glob("*.json")):
        loss, fewer = json.loads(path.read_text())
        rows.append([*path.stem.split("@"), f"{loss:.4f}", fewer])
    show(rows)


if __name__ == "__main__":
    main()
