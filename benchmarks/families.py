"""Every causal and image-text type that transformers lists, as a tiny model: Skerry must match it or refuse it.

A type matches if Skerry has the library's loss at step 0, if a LoRA step changes that, and if the merged export in
transformers and the adapter in PEFT both have the run's last loss. Name some types to try only those. The exit status
is 1 if any gives a traceback or another loss.
"""

import argparse
import logging
import math
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "critical"}

import peft
import torch
import transformers as tf
from tiny_configs import tiny_configs
from transformers.models.auto import modeling_auto

import skerry
import skerry.run.loop  # Imported once, and not by every child.
from skerry.data.tokens.tokenizer import load_tokenizer

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
IMAGE_TEXT = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
CHATS = [
    (f"Boat {number}?" + " Come in." * (number % 3), f"Berth {number}." + " Over." * (number % 2))
    for number in range(6)
]
TOLERANCE = 2e-4
SECONDS = 240
MOST_PARAMETERS = 30_000_000


def auto_class(kind):
    """The one that a published model of the type declares."""
    return tf.AutoModelForImageTextToText if kind in IMAGE_TEXT else tf.AutoModelForCausalLM


@torch.no_grad()
def reference_loss(model):
    """Of each conversation alone, over its reply and the token that ends it."""
    total = 0.0
    count = 0
    for asked, said in CHATS:
        prompt = [*f"u:{asked}".encode(), 256, *b"a:"]
        reply = [*said.encode(), 256]
        logits = model.eval()(input_ids=torch.tensor([prompt + reply]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits.float(), torch.tensor(reply), reduction="sum").item()
        count += len(reply)
    return total / count


def saved_tiny_model(kind, folder):
    """Returns the library's loss, or None if the model does not take text alone. Raises if none can be built."""
    failure = None
    is_saved = False
    for settings in tiny_configs(kind):
        try:
            config = tf.AutoConfig.for_model(kind, **settings)
            with torch.device("meta"):
                size = sum(weight.numel() for weight in auto_class(kind).from_config(config).parameters())
            if size > MOST_PARAMETERS:
                raise ValueError(f"it still has {size:,} parameters")
            torch.manual_seed(0)
            model = auto_class(kind).from_config(config).float()
            with torch.no_grad():
                for weight in filter(torch.is_floating_point, model.parameters()):
                    weight.add_(torch.randn_like(weight) * 0.05)  # Zeros would hide a tensor that is left unread.
            model.save_pretrained(folder)
            is_saved = True
            loss = reference_loss(auto_class(kind).from_pretrained(folder))
            if math.isfinite(loss):
                return loss
        except Exception as error:
            failure = error
    if is_saved:
        return None
    raise failure


def check(what, found, expected):
    if not abs(found - expected) < TOLERANCE * expected:
        raise AssertionError(f"{what} is {found:.5f}, and should be {expected:.5f}")


def trial(kind, folder):
    try:
        expected = saved_tiny_model(kind, folder / "base")
    except Exception as error:
        return "not built", f"{type(error).__name__}: {error}"
    load_tokenizer("bytes").with_templates({"default": TEMPLATE}).save(folder / "base")
    rows = [{"prompt": asked, "completion": said} for asked, said in CHATS]
    settings = {
        "run": {"dir": folder / "run", "steps": 2},
        "model": {"name": folder / "base"},
        "lora": {"rank": 4},
        "data": {"train": rows, "val": rows, "seq_len": 96, "batch_size": 2},
        "optim": {"lr": 0.01},
        "compute": {"precision": "fp32", "compile": False, "threads": 1},
        "log": {"peak_tflops": 1, "eval_every": 0},
    }
    try:
        skerry.train(settings)
    except skerry.InputError as error:
        return "refused" if expected else "refused, and fails in transformers", str(error).replace(str(folder), "")
    if expected is None:
        return "not built", "Skerry trains it, but transformers gives no loss to compare with"
    first, last = (event["val_loss"] for event in skerry.read_metrics(folder / "run", "eval"))
    check("the loss at step 0", first, expected)
    if abs(last - first) < 5 * TOLERANCE * first:
        raise AssertionError(f"training takes the loss from {first:.5f} only to {last:.5f}")
    check(
        "the export's loss",
        reference_loss(auto_class(kind).from_pretrained(skerry.export(folder / "run", folder / "out"))),
        last,
    )
    try:
        adapter = skerry.export(folder / "run", folder / "adapter", adapter=True)
    except skerry.InputError as error:
        return "matches, but its adapter is exported only merged", str(error)
    for own_class in {auto_class(kind), tf.AutoModelForCausalLM if kind in CAUSAL else auto_class(kind)}:
        base = own_class.from_pretrained(folder / "base")
        if abs(reference_loss(base) - expected) < TOLERANCE * expected:  # Some causal classes cannot load the whole's.
            check("the adapter's loss in PEFT", reference_loss(peft.PeftModel.from_pretrained(base, adapter)), last)
    return "matches", ""


def in_child(kind, answer):
    signal.alarm(SECONDS)
    resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30))
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as sys.stdout:
        try:
            verdict = trial(kind, Path(folder))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            verdict = "WRONG", f"{type(error).__name__}: {error} ({Path(place.filename).name}:{place.lineno})"
    answer.send(verdict)


def verdict_on(kind):
    """Each type gets a process, since some change the library's state or take all the memory."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=in_child, args=(kind, theirs))
    child.start()
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        return "WRONG", "its process has died"
    finally:
        child.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE")
    kinds = parser.parse_args().types or sorted({*CAUSAL, *IMAGE_TEXT})
    by_verdict = {}
    for kind in kinds:
        verdict, reason = verdict_on(kind)
        by_verdict.setdefault(verdict, []).append(kind)
        print(f"{kind}: {verdict}. {' '.join(reason.split())[:200]}", flush=True)
    print(f"\nOf {len(kinds)} types in transformers {tf.__version__}:")
    for verdict, own in sorted(by_verdict.items()):
        print(f"{len(own)} {verdict}" + ("" if verdict == "matches" else f": {', '.join(own)}"))
    sys.exit("WRONG" in by_verdict)


if __name__ == "__main__":
    main()
