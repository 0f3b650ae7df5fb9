"""Made-up conversations, and tiny models that have a chat template."""

import json
import random
import shutil

import tokenizers

from tests.models.tiny import NO_MODEL_KEYS, saved_model

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
WORDS = ["skerry", "island", "the", "sea", "naïve", "tide,", '"rock"', "gull;", "of", "a"]


def turns(*texts):
    """A user and the assistant, in turn."""
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def made_up(count, seed=0):
    chance = random.Random(seed)
    return [
        turns(*(" ".join(chance.choices(WORDS, k=chance.randint(1, 3))) for _ in range(chance.choice([2, 2, 4]))))
        for _ in range(count)
    ]


def made_up_pairs(count, seed=0):
    """The chosen answer begins with "sea", and the rejected one with "rock". Some prompts have an earlier turn."""
    chance = random.Random(seed)

    def words(first=""):
        return first + " ".join(chance.choices(WORDS, k=chance.randint(1, 3)))

    return [
        {
            "prompt": turns(*(words() for _ in range(chance.choice([1, 1, 3])))),
            "chosen": [{"role": "assistant", "content": words("sea ")}],
            "rejected": [{"role": "assistant", "content": words('"rock" ')}],
        }
        for _ in range(count)
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_chats(path, conversations):
    return write_rows(path, [{"messages": messages} for messages in conversations])


def save_tokenizer(folder, template=TEMPLATE, specials=("<turn>", "<end>"), bos="<s>", eos="</s>"):
    """A small BPE that adds a BOS of its own, as Llama's does."""
    backend = tokenizers.ByteLevelBPETokenizer()
    text = [" ".join(WORDS), "user\nassistant\n"] * 2
    backend.train_from_iterator(text, 296, show_progress=False, special_tokens=[bos, eos, *specials])
    backend.post_processor = tokenizers.processors.TemplateProcessing([bos, "$A"], special_tokens=[(bos, 0)])
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": bos, "eos_token": eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def chat_model(kind, folder, tokenizer, **changes):
    """Saves a model with that tokenizer. Returns it, and the settings that train it."""
    model = saved_model(kind, folder, **changes)
    shutil.copytree(tokenizer, folder, dirs_exist_ok=True)
    return model, NO_MODEL_KEYS | {"model.name": folder, "data.seq_len": 64}
