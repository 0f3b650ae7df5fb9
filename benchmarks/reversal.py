"""A toy task for GRPO, and the choice of its loss.

A small model is taught to answer four digits: 70% of its examples copy them, and 30% reverse them. The reward is 1 for
the reversal. Run as a script, it compares losses in a plain loop, with a sampler that is not quite the trainer.
"""

import argparse
import copy
import itertools
import json
import random
import statistics
import tempfile
from pathlib import Path

import torch
import transformers

import skerry

END = 256
GRPO = {
    "objective.name": "grpo",
    "objective.rewards": "exact",
    "objective.max_tokens": 6,
    "data.batch_size": 8,
    "optim.lr": 3e-4,
    "compute.threads": 1,
    "compute.compile": False,
    "compute.precision": "fp32",
}
LOSSES = {
    "no ratio": lambda log_p, ratio, advantage, q: -advantage * log_p,
    "ratio": lambda log_p, ratio, advantage, q: -advantage * ratio,
    "DAPO": lambda log_p, ratio, advantage, q: -(ratio * advantage).minimum(ratio.clamp(0.8, 1.28) * advantage),
    "CISPO, up to 2": lambda log_p, ratio, advantage, q: -ratio.detach().clamp(max=2) * advantage * log_p,
    "CISPO, up to 5": lambda log_p, ratio, advantage, q: -ratio.detach().clamp(max=5) * advantage * log_p,
    "DPPO": lambda log_p, ratio, advantage, q: (
        -ratio * advantage * ((log_p.exp() - q) * advantage.sign() <= 0.2) + 0.001 * ratio.log().square()
    ),
}
SAMPLERS = {"exact": (0, 0.0), "4 steps old": (4, 0.0), "noisy logits": (0, 1.5)}
"""The steps by which each is behind, and the deviation of the noise on its logits."""


def taught_model(folder):
    """Returns the folder of its export."""
    chance = random.Random(0)
    digits = [f"{chance.randrange(10_000):04}" for _ in range(9600)]
    rows = [{"prompt": f"{own}=", "completion": own[::-1] if chance.random() < 0.3 else own} for own in digits]
    shape = {"dim": 64, "layers": 2, "heads": 4, "kv_heads": 4, "ffn_dim": 128, "vocab_size": 257}
    data = {"train": rows, "seq_len": 39, "batch_size": 8}
    compute = {"threads": 1, "compile": False, "precision": "fp32"}
    run = {"dir": folder / "taught", "steps": 500}
    optim = {"lr": 5e-3}
    skerry.train({"model": shape, "data": data, "run": run, "optim": optim, "compute": compute, "log.level": "error"})
    return skerry.export(folder / "taught", folder / "model", dtype="fp32")


def write_prompts(path):
    digits = [f"{number:04}" for number in random.Random(1).sample(range(10_000), 2000)]
    path.write_text("".join(json.dumps({"prompt": f"{own}=", "answer": own[::-1]}) + "\n" for own in digits))
    return path


@torch.no_grad()
def sampled(model, prompts, noise):
    rows, odds = prompts, []
    for _ in range(5):
        logits = model(rows).logits[:, -1]
        all_odds = (logits + noise * torch.randn_like(logits)).softmax(1)
        drawn = all_odds.multinomial(1)
        odds.append(all_odds.gather(1, drawn))
        rows = torch.cat([rows, drawn], dim=1)
    is_reversed = (rows[:, 5:9] == prompts[:, :4].flip(1)).all(1) & (rows[:, 9] == END)
    return rows, torch.cat(odds, dim=1), is_reversed.float()


def prompts_of(count):
    return torch.cat([torch.randint(48, 58, (count, 4)), torch.full((count, 1), ord("="))], dim=1)


def trained(base, loss, behind, noise, seed, steps):
    """The reward that it ends with, on new prompts and with an exact sampler."""
    torch.manual_seed(seed)
    model = copy.deepcopy(base)
    sampler = copy.deepcopy(base)
    optimizer = torch.optim.AdamW(model.parameters(), GRPO["optim.lr"], (0.9, 0.95), weight_decay=0)
    past = []
    for _ in range(steps):
        past = [*past, copy.deepcopy(model.state_dict())][-behind - 1 :]
        sampler.load_state_dict(past[0])
        rows, odds, rewards = sampled(sampler, prompts_of(8).repeat_interleave(8, dim=0), noise)
        advantages = (rewards.view(8, 8) - rewards.view(8, 8).mean(1, keepdim=True)).view(-1, 1)
        log_probs = model(rows[:, :-1]).logits[:, 4:].log_softmax(2).gather(2, rows[:, 5:, None])[..., 0]
        optimizer.zero_grad()
        loss(log_probs, log_probs.exp() / odds, advantages, odds).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return sampled(model, prompts_of(512), noise=0)[2].mean().item()


def main():
    from harness import show

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        base = transformers.AutoModelForCausalLM.from_pretrained(taught_model(Path(folder)))
    torch.set_num_threads(1)
    table = {name: [name] for name in LOSSES}
    for (name, loss), sampler in itertools.product(LOSSES.items(), SAMPLERS.values()):
        rewards = [trained(base, loss, *sampler, seed, args.steps) for seed in range(args.seeds)]
        table[name].append(f"{statistics.mean(rewards):.2f} ({min(rewards):.2f})")
    show([["mean reward (least)", *SAMPLERS], *table.values()])


if __name__ == "__main__":
    main()
