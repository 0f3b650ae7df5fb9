"""DPO and GRPO on a pretrained model with LoRA: what they learn, their defaults, and their speed beside TRL."""

import itertools
import json
import random
import statistics
import tempfile
from pathlib import Path

from fine_tuning import against_trl, paragraphs, sentence_pairs
from harness import SKERRY, corpus_settings, events, finish, flags, run_parts, show, start, train

from skerry.objectives.built_in_rewards import number

ANSWER_TOKENS = 16
VARIETY = """
def variety(completions, **columns):
    return [len(set(own[0]["content"].split())) for own in completions]
"""


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def said(role, text):
    return [{"role": role, "content": text}]


def questions():
    chance = random.Random(0)
    lists = [chance.sample(range(10, 100), 4) for _ in range(2100)]
    asked = "What is the second number in this list? {}, {}, {}, {}"
    return [{"prompt": asked.format(*numbers), "answer": numbers[1]} for numbers in lists]


def task_settings(args, folder):
    rows = questions()
    return {
        "model.name": args.model,
        "lora.rank": 16,
        "objective.name": "grpo",
        "objective.rewards": "number",
        "objective.max_tokens": ANSWER_TOKENS,
        "data.train": write_rows(folder / "train.jsonl", rows[100:]),
        "data.val": write_rows(folder / "val.jsonl", rows[:100]),
        "data.batch_size": 8,
        "run.steps": args.steps,
        "log.eval_every": 0,
        "log.every": 1,
    }


def reward_in_transformers(run_dir):
    import transformers

    export = run_dir / "export"
    finish([start([*SKERRY, "export", run_dir, "--out", export, "--dtype", "fp32"], run_dir / "log")], 600)
    model = transformers.AutoModelForCausalLM.from_pretrained(export)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export, padding_side="left")
    rows = questions()[:100]
    asked = [said("user", row["prompt"]) for row in rows]
    prompts = tokenizer.apply_chat_template(asked, add_generation_prompt=True, padding=True, return_tensors="pt")
    ids = model.generate(**prompts, max_new_tokens=ANSWER_TOKENS, do_sample=False)[:, prompts["input_ids"].shape[1] :]
    answers = tokenizer.batch_decode(ids, skip_special_tokens=True)
    cut_off = [tokenizer.eos_token_id not in own for own in ids.tolist()]
    return statistics.mean(number(answers, [row["answer"] for row in rows], cut_off))


def rewards_of(run_dir):
    first, last = (event["reward"] for event in events(run_dir, "eval"))
    return [first, last, statistics.mean(step["reward"] for step in events(run_dir, "step")[-5:])]


def grpo_task(args):
    """Naming the second of four numbers, on one island and on two that share its prompts."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = task_settings(args, folder)
        train(folder / "one", settings)
        two = settings | {"run.dir": folder / "two", "data.batch_size": 4}
        finish([start([*SKERRY, "local", 2, *flags(two)], folder / "log")], 3600)
        rows = [["", "held out, at step 0", "at the end", "sampled, in the last 5 steps", "in transformers"]]
        rows.append(["one island", *rewards_of(folder / "one"), reward_in_transformers(folder / "one")])
        rows.append(["two islands", *rewards_of(folder / "two/island-0"), reward_in_transformers(folder / "two")])
    show(rows)


def grpo_rates(args):
    """The same task on one island, at several learning rates."""
    rows = [["optim.lr", "held out, at step 0", "at the end", "sampled, in the last 5 steps"]]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for lr in args.rates.split(","):
            train(folder / lr, task_settings(args, folder) | {"optim.lr": lr})
            rows.append([lr, *rewards_of(folder / lr)])
    show(rows)


def pairs_of(texts, count):
    """The chosen answer follows the prompt in its book, and the rejected one follows another."""
    texts = list(itertools.islice(texts, count))
    others = random.Random(0).sample(texts, len(texts))
    return [
        {"prompt": said("user", asked), "chosen": said("assistant", own), "rejected": said("assistant", other)}
        for (asked, own), (_, other) in zip(texts, others, strict=True)
    ]


def dpo_rates(args):
    """Telling a book's next sentence from another of its sentences, at several learning rates."""
    corpus = corpus_settings(args.corpus)["data.train"]
    rows = [["optim.lr", "loss", "accuracy", "change in a chosen answer's log-probability"]]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = {"model.name": args.model, "lora.rank": 16, "run.steps": args.steps, "log.eval_every": 0}
        settings |= {"data.seq_len": 256, "data.batch_size": 2}
        for role, count in (("train", 1000), ("val", 48)):
            pairs = pairs_of(sentence_pairs(sorted(corpus.glob(f"{role}*"))), count)
            settings[f"data.{role}"] = write_rows(folder / f"{role}.jsonl", pairs)
        for lr in args.rates.split(","):
            train(folder / lr, settings | {"optim.lr": lr})
            first, last = events(folder / lr, "eval")
            rows.append([lr, last["val_loss"], last["accuracy"], last["chosen_log_prob"] - first["chosen_log_prob"]])
    show(rows)


def speed_settings(args):
    return {"model.name": args.model, "lora.rank": 16, "data.val_fraction": 0, "compute.device": "cpu"}


def dpo_speed(args):
    """Pairs of paragraphs. Both count their answers' tokens, which varies less from step to step than pairs do."""
    texts = paragraphs(min(corpus_settings(args.corpus)["data.train"].glob("train*")))
    variants = {f"TRL, {pairs} a step": {"per_device_train_batch_size": pairs} for pairs in (1, 2)}
    with tempfile.TemporaryDirectory() as folder:
        pairs = write_rows(Path(folder, "pairs.jsonl"), pairs_of(zip(texts, texts, strict=False), 300))
        settings = {"objective.name": "dpo", "data.train": pairs, "data.seq_len": 768, "data.batch_size": 1}
        settings |= {"run.steps": 8, "compute.compile": True}
        against_trl(speed_settings(args) | settings, variants, args.repeats, warm_up_steps=2)


def grpo_speed(args):
    """Replies to a book's sentences, with a reward that differs within every group, so that none is skipped."""
    sentences = sentence_pairs(sorted(corpus_settings(args.corpus)["data.train"].glob("train*")))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "rewards.py").write_text(VARIETY)
        prompts = [{"prompt": said("user", asked)} for asked, _ in itertools.islice(sentences, 200)]
        settings = {
            "objective.name": "grpo",
            "objective.rewards": f"{folder / 'rewards.py'}:variety",
            "objective.max_tokens": 48,
            "data.train": write_rows(folder / "prompts.jsonl", prompts),
            "data.batch_size": 2,
            "optim.lr": 1e-6,
            "run.steps": 5,
        }
        against_trl(speed_settings(args) | settings, {"TRL": {}}, args.repeats, warm_up_steps=1, unit="answers")


if __name__ == "__main__":
    parts = [grpo_task, grpo_rates, grpo_speed, dpo_rates, dpo_speed]
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    run_parts(__doc__, parts, corpus=None, model=model, steps=30, repeats=2, rates="1e-4,3e-4,1e-3")
