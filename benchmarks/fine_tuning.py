"""Fine-tuning a pretrained model: its defaults, a chat task on islands, its speed beside TRL, and lm-eval."""

import gzip
import itertools
import json
import random
import re
import statistics
import sys
import tempfile
from pathlib import Path

from harness import (
    LOSS_WORKLOAD,
    SKERRY,
    corpus_settings,
    events,
    finish,
    flags,
    in_process,
    run_parts,
    show,
    start,
    train,
)

from skerry.config.load import read_toml

BOATS = ["Petrel", "Fulmar", "Gannet", "Puffin", "Curlew", "Dunlin", "Osprey", "Kestrel", "Merlin", "Plover", "Skua"]
BOATS += ["Tern", "Heron", "Avocet", "Bittern", "Eider", "Godwit", "Harrier", "Kittiwake", "Lapwing", "Shearwater"]
UNSEEN_BOATS = ["Albatross", "Cormorant", "Sandpiper", "Turnstone"]
CARGOES = ["herring", "timber", "salt", "wool", "coal", "barley", "slate", "rope"]
QUESTIONS = [
    "This is the {boat}, with {cargo}. May we come in?",
    "{boat} here. Where do we land our {cargo}?",
    "We have {cargo} aboard the {boat}. Is there room?",
]
GREETINGS = ["Ahoy", "Aye", "Welcome", "Hail"]
ANSWER = "{greeting}, {boat}. Take berth {berth} and land your {cargo}. Over."
SHORT_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:\n{% endif %}"
)
# Qwen3.5-0.8B, at half its width and a third of its depth.
SMALL_QWEN3_5 = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 8, "tie_word_embeddings": True}
SMALL_QWEN3_5 |= {"num_attention_heads": 4, "num_key_value_heads": 1}
SMALL_QWEN3_5 |= {"linear_num_key_heads": 8, "linear_num_value_heads": 8}
TRL_VARIANTS = {
    "padded, by length": {"per_device_train_batch_size": 4, "train_sampling_strategy": "group_by_length"},
    "packed": {"packing": True},
    # Without the padding, each new length compiles again, for five minutes.
    "packed, compiled": {"packing": True, "torch_compile": True, "pad_to_multiple_of": 1024},
}


def write_chats(path, pairs):
    with open(path, "w") as file:
        for asked, said in pairs:
            messages = [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]
            print(json.dumps({"messages": messages}), file=file)
    return path


def harbour_calls(boats, count):
    """The greeting and the berth are drawn, so the loss has a floor, and a ratio of two losses means something."""
    chance = random.Random(count)
    for _ in range(count):
        call = {"boat": chance.choice(boats), "cargo": chance.choice(CARGOES)}
        answer = ANSWER.format(greeting=chance.choice(GREETINGS), berth=chance.randint(1, 9), **call)
        yield chance.choice(QUESTIONS).format(**call), answer


def paragraphs(path):
    with gzip.open(path, "rt") if path.suffix == ".gz" else open(path) as file:
        for line in file:
            yield from (text for text in json.loads(line)["text"].split("\n\n") if 200 < len(text) < 900)


def text_settings(args):
    corpus = corpus_settings(args.corpus)["data.train"]
    data = {"data.train": min(corpus.glob("train*")), "data.val": corpus, "data.val_tokens": 2048, "log.eval_every": 0}
    return data | {"model.name": args.model, "data.seq_len": 256, "data.batch_size": 2, "run.steps": args.steps}


def defaults(args):
    """Held-out loss on text, with the defaults and with their neighbours."""
    lora = {"lora.rank": 16}
    cases = {
        "defaults": {},
        "a third of the rate": {"optim.lr": 3e-5},
        "three times the rate": {"optim.lr": 3e-4},
        "weight decay 0.1": {"optim.weight_decay": 0.1},
        "Muon": {"optim.name": "muon"},
        "Muon at 3e-3, as from scratch": {"optim.name": "muon", "optim.lr": 3e-3, "optim.weight_decay": 0.1},
        "LoRA, defaults": lora,
        "LoRA, a third of the rate": lora | {"optim.lr": 3e-4},
        "LoRA, three times the rate": lora | {"optim.lr": 3e-3},
    }
    rows = [["", "loss at step 0", "at the end"]]
    for name, settings in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            run_dir = Path(folder, "run")
            train(run_dir, text_settings(args) | settings | {"checkpoint.enabled": False})
            rows.append([name, *(event["val_loss"] for event in events(run_dir, "eval"))])
    show(rows)


def right_answers(export):
    """Of the questions about boats that it has never met, as transformers generates from the export."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(export)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    right = 0
    for boat, cargo, question in zip(UNSEEN_BOATS * 2, CARGOES, itertools.cycle(QUESTIONS)):
        messages = [{"role": "user", "content": question.format(boat=boat, cargo=cargo)}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=40)[0, prompt["input_ids"].shape[1] :]
        expected = ANSWER.format(greeting=f"({'|'.join(GREETINGS)})", berth=r"\d", boat=boat, cargo=cargo)
        right += bool(re.fullmatch(expected + re.escape(tokenizer.eos_token), tokenizer.decode(ids)))
    return f"{right} of {len(CARGOES)}"


def harbour_settings(args, folder):
    return {
        "model.name": args.model,
        "lora.rank": 16,
        "data.train": write_chats(folder / "train.jsonl", harbour_calls(BOATS, 2000)),
        "data.val": write_chats(folder / "val.jsonl", harbour_calls(UNSEEN_BOATS, 64)),
        "data.seq_len": 160,
        "data.batch_size": 4,
        "run.steps": 2 * args.steps,
        "compute.compile": False,
        "log.eval_every": 0,
    }


def chat(args):
    """LoRA learns to answer as a harbour master, on one island and on two that share its rows."""
    outers = {
        "two islands": {},
        "two islands, 0.9 and 0.5": {"diloco.outer_lr": 0.9, "diloco.outer_momentum": 0.5},
        "two islands, DiLoCo's 0.7 and 0.9": {"diloco.outer_lr": 0.7, "diloco.outer_momentum": 0.9},
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = harbour_settings(args, folder)
        train(folder / "one island", settings)
        for label, outer in outers.items():
            own = {"run.dir": folder / label, "data.batch_size": 2, "diloco.inner_steps": 10} | outer
            finish([start([*SKERRY, "local", 2, *flags(settings | own)], folder / "log")], 3600)

        rows = [["", "loss at step 0", "at the end", "of one island's", "answers that are right, and stop"]]
        for label in ("one island", *outers):
            first, last = (
                event["val_loss"] for event in events(folder / label / ("island-0" * (label in outers)), "eval")
            )
            finish([start([*SKERRY, "export", folder / label, "--out", folder / label / "out"], folder / "log")], 600)
            rows.append(
                [label, first, last, last / (rows[1][2] if rows[1:] else last), right_answers(folder / label / "out")]
            )
    show(rows)


def around_the_defaults(folder, settings):
    """The last validation loss with the batch and length that follow the data, and with their neighbours."""

    def case(name, own):
        run_dir = folder / name
        train(run_dir, settings | {"log.eval_every": 0, "checkpoint.enabled": False} | own)
        config = read_toml(run_dir / "config.toml")
        first, last = events(run_dir, "eval")
        shape = f"{config['data']['batch_size']} x {config['data']['seq_len']}"
        rows.append([name, config["run"]["epochs"], shape, last["step"], first["val_loss"], last["val_loss"]])
        return config["run"]["epochs"], config["data"]["batch_size"]

    rows = [["", "epochs", "a step", "steps", "loss at step 0", "at the end"]]
    epochs, batch = case("defaults", {})
    case("a third of the batch", {"data.batch_size": max(1, batch // 3), "run.epochs": epochs})
    case("four times the batch", {"data.batch_size": 4 * batch, "run.epochs": epochs})
    case("8 rows of 1024", {"data.batch_size": 8, "data.seq_len": 1024, "run.epochs": epochs})
    case("one epoch", {"run.epochs": 1})
    case("twice the epochs", {"run.epochs": 2 * epochs})
    show(rows)


def small_file(args):
    """LoRA on 200 of the harbour master's conversations, scored on boats that it has never met."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = {
            "data.train": write_chats(folder / "train.jsonl", harbour_calls(BOATS, 200)),
            "data.val": write_chats(folder / "val.jsonl", harbour_calls(UNSEEN_BOATS, 64)),
        }
        around_the_defaults(folder, data | {"model.name": args.model, "lora.rank": 16})


def no_other_flag(args):
    """The README's line on 200 of the harbour master's conversations, and what its export then answers."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        chats = write_chats(folder / "chats.jsonl", harbour_calls(BOATS, 200))
        train(folder / "run", {"model.name": args.model, "data.train": chats, "lora.rank": 16})
        finish([start([*SKERRY, "export", folder / "run", "--out", folder / "out"], folder / "log")], 600)
        first, *_, last = events(folder / "run", "eval")
        show(
            [
                ["steps", "loss at step 0", "at the end", "answers that are right, and stop"],
                [last["step"], first["val_loss"], last["val_loss"], right_answers(folder / "out")],
            ]
        )


def sentence_pairs(paths):
    for path in paths:
        for paragraph in paragraphs(path):
            sentences = [own for own in re.split(r"(?<=[.?!]) ", " ".join(paragraph.split())) if 20 < len(own) < 200]
            yield from itertools.pairwise(sentences)


def large_files(args):
    """LoRA on up to 20,000 conversations, whose reply is the next sentence of a book. The base is a very small one."""
    corpus = corpus_settings(args.corpus)
    first, *others = sorted(args.corpus.glob("train*"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shape = {"model.dim": 64, "model.layers": 2, "model.heads": 2, "model.kv_heads": 2, "model.ffn_dim": 192}
        train(folder / "first", LOSS_WORKLOAD | corpus | shape | {"data.train": first, "run.steps": 400})
        finish([start([*SKERRY, "export", folder / "first", "--out", folder / "base"], folder / "log")], 600)
        settings = {
            "model.name": folder / "base",
            "lora.rank": 16,
            "data.chat_template": SHORT_TEMPLATE,
            "data.val": write_chats(folder / "val.jsonl", sentence_pairs(args.corpus.glob("val*"))),
        }
        for count in (2000, 20000):
            path = write_chats(folder / f"{count}.jsonl", itertools.islice(sentence_pairs(others), count))
            print(len(path.read_text().splitlines()), "conversations")
            around_the_defaults(folder / str(count), settings | {"data.train": path})


def paragraph_chats(args, path):
    corpus = corpus_settings(args.corpus)["data.train"]
    texts = list(itertools.islice(paragraphs(min(corpus.glob("train*"))), 1000))
    return write_chats(path, zip(texts[::2], texts[1::2], strict=True))


def speed_of(steps, warm_up_steps=3, field="targets_per_s"):
    timed = steps[warm_up_steps:]
    done = sum(step["step_s"] * step[field] for step in timed)
    return {"speed": done / sum(step["step_s"] for step in timed), "peak_mib": steps[-1]["peak_mib"]}


def against_trl(settings, variants, repeats, warm_up_steps=3, unit="targets"):
    """Medians of alternating runs. `variants` are TRL's options."""
    runs = {name: [] for name in ("Skerry", *variants)}
    peer = Path(__file__).with_name("trl_peer.py")
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            steps = train(Path(folder, "run"), settings | {"log.every": 1})
        runs["Skerry"].append(speed_of(steps, warm_up_steps, f"{unit}_per_s"))
        for name, options in variants.items():
            runs[name].append(in_process(peer, json.dumps(settings, default=str), json.dumps(options), warm_up_steps))
    speeds = {name: statistics.median(run["speed"] for run in own) for name, own in runs.items()}
    peaks = {name: statistics.median(run["peak_mib"] for run in own) for name, own in runs.items()}
    rows = [["", f"{unit}/s", "peak MiB", "Skerry's speed / its", "Skerry's memory / its"]]
    rows += [
        [name, speeds[name], peaks[name], speeds["Skerry"] / speeds[name], peaks["Skerry"] / peaks[name]]
        for name in runs
    ]
    show(rows)


def beside_trl(args, model, variants):
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "model.name": model,
            "lora.rank": 16,
            "data.train": paragraph_chats(args, Path(folder, "chats.jsonl")),
            "data.seq_len": 512,
            "data.batch_size": 2,
            "data.val_fraction": 0,
            "run.steps": 10,
            "compute.device": "cpu",
            "compute.compile": True,
        }
        against_trl(settings, variants, args.repeats)


def trl(args):
    """Target tokens a second and peak memory with LoRA, beside TRL's SFTTrainer with PEFT."""
    beside_trl(args, args.model, TRL_VARIANTS)


def hybrid(args):
    """The same on a small Qwen3.5, with random weights and the tokenizer of --model."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    config = transformers.AutoConfig.for_model("qwen3_5_text", vocab_size=len(tokenizer), **SMALL_QWEN3_5)
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        # On a CPU, TRL cannot pack a hybrid's sequences.
        padded = TRL_VARIANTS["padded, by length"]
        variants = {f"padded, {rows} a step": padded | {"per_device_train_batch_size": rows} for rows in (2, 4)}
        beside_trl(args, folder, variants)


def quantized_speed(args):
    """LoRA's speed on a quantised base, at 2,048 tokens a step."""
    runs = {None: [], "nf4": [], "int8": []}
    with tempfile.TemporaryDirectory() as folder:
        settings = {"model.name": args.model, "lora.rank": 16, "data.seq_len": 1024, "data.batch_size": 2}
        settings |= {"data.train": paragraph_chats(args, Path(folder, "chats.jsonl")), "data.val_fraction": 0}
        settings |= {"run.steps": 6, "log.every": 1, "checkpoint.enabled": False}
        for repeat, format in itertools.product(range(args.repeats), runs):
            steps = train(Path(folder, f"{format}-{repeat}"), settings | {"model.quantize": format})
            runs[format].append(speed_of(steps)["speed"])
    speeds = {format: statistics.median(own) for format, own in runs.items()}
    rows = [[format or "as published", speed, speed / speeds[None]] for format, speed in speeds.items()]
    show([["base", "targets/s", "of the first"], *rows])


def quantized_chat(args):
    """The task of `chat` on two islands, with the base as it is published and in NF4."""
    rows = [["base", "loss at step 0", "at the end", "of the first", "answers that are right, and stop"]]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = harbour_settings(args, folder) | {"data.batch_size": 2}
        for format in (None, "nf4"):
            run_dir = folder / str(format)
            own = {"run.dir": run_dir, "model.quantize": format}
            finish([start([*SKERRY, "local", 2, *flags(settings | own)], folder / "log")], 3600)
            finish([start([*SKERRY, "export", run_dir, "--out", run_dir / "out"], folder / "log")], 600)
            first, last = (event["val_loss"] for event in events(run_dir / "island-0", "eval"))
            reference = rows[1][2] if format else last
            rows.append([format or "as published", first, last, last / reference, right_answers(run_dir / "out")])
    show(rows)


def lm_eval(args):
    """lm-eval scores the base and an export on held-out paragraphs. It needs `pip install lm-eval accelerate`."""
    rows = [["", "bits per byte"]]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        train(folder / "run", text_settings(args))
        finish([start([*SKERRY, "export", folder / "run", "--out", folder / "export"], folder / "log")], 600)
        held_out = itertools.islice(paragraphs(min(args.corpus.glob("val*"))), 40)
        (folder / "held-out.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in held_out))
        task = {
            "task": "held_out",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(folder / "held-out.jsonl")}},
            "test_split": "test",
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "text",
            "metric_list": [{"metric": "bits_per_byte"}],
        }
        (folder / "held_out.yaml").write_text(json.dumps(task))
        for label, model in {"base": args.model, "export": folder / "export"}.items():
            command = [
                sys.executable,
                "-m",
                "lm_eval",
                "--model",
                "hf",
                "--model_args",
                f"pretrained={model},dtype=float32",
            ]
            command += [
                "--tasks",
                folder / "held_out.yaml",
                "--device",
                "cpu",
                "--output_path",
                folder / "scores" / label,
            ]
            finish([start(command, folder / "log")], 1800)
            (scores,) = (folder / "scores" / label).rglob("results*.json")
            rows.append([label, json.loads(scores.read_text())["results"]["held_out"]["bits_per_byte,none"]])
    show(rows)


if __name__ == "__main__":
    parts = [defaults, no_other_flag, small_file, large_files, chat, trl, lm_eval]
    parts += [hybrid, quantized_speed, quantized_chat]
    run_parts(__doc__, parts, corpus=None, model="HuggingFaceTB/SmolLM2-135M-Instruct", steps=20, repeats=1)
