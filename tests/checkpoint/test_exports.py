"""A model comes out as it went in, but for its weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import skerry
from skerry.data.tokens.tokenizer import load_tokenizer
from skerry.models.hub import ModelSource
from tests.chats import TEMPLATE, chat_model, save_tokenizer
from tests.command import events
from tests.models.tiny import GROUPED, KINDS, NO_MODEL_KEYS, SHAPE
from tests.ranks import configure

pytestmark = pytest.mark.slow
EXPERTS = GROUPED | {"num_experts_per_tok": 2}
VISION = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
LINEAR_ATTENTION = {
    f"linear_{key}": 2 for key in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
}
FAMILIES = KINDS | {
    "mistral": GROUPED | {"sliding_window": None},
    "qwen2": GROUPED | {"tie_word_embeddings": True},
    "phi3": GROUPED,
    "olmo2": GROUPED,
    "gpt_neox": SHAPE | {"intermediate_size": 64},
    "opt": SHAPE | {"ffn_dim": 64, "word_embed_proj_dim": 32},
    "mixtral": EXPERTS | {"num_local_experts": 12},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16},
    "gpt_oss": EXPERTS | {"num_local_experts": 4},
    "glm4_moe": EXPERTS | {"n_routed_experts": 4, "moe_intermediate_size": 16},
    "mamba": {"vocab_size": 301, "hidden_size": 32, "num_hidden_layers": 2},
    "gemma3": {
        "text_config": GROUPED,
        "vision_config": VISION | {"image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
    },
    "qwen3_5": {
        "text_config": GROUPED | LINEAR_ATTENTION | {"layer_types": ["linear_attention", "full_attention"]},
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "num_heads": 2,
            "intermediate_size": 16,
            "out_hidden_size": 32,
        },
    },
}


def save_base(kind, folder, tokenizer):
    """In bf16, as most are published, with what lies beside a real one."""
    import transformers

    config = transformers.AutoConfig.for_model(kind, **FAMILIES[kind])
    auto = "AutoModelForImageTextToText" if "vision_config" in FAMILIES[kind] else "AutoModelForCausalLM"
    torch.manual_seed(0)
    getattr(transformers, auto).from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    shutil.copytree(tokenizer, folder, dirs_exist_ok=True)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 7], "repetition_penalty": 1.1}))
    (folder / "preprocessor_config.json").write_text("{}")
    (folder / "LICENSE").write_text("Free to sail.")
    return NO_MODEL_KEYS | {"model.name": folder}


def exported(folder, *layers, **options):
    assert skerry.train(configure({"run.dir": folder / "run", "run.steps": 2}, *layers)) == 0
    return skerry.export(folder / "run", folder / "out", **options)


def settings_in(folder, name="config.json"):
    return json.loads((folder / name).read_text())


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_run_at_rate_0_exports_its_base(kind, corpus, chat_tokenizer, tmp_path):
    base = tmp_path / "base"
    out = exported(tmp_path, save_base(kind, base, chat_tokenizer), {"data.train": corpus, "optim.lr": 0})
    assert sorted(path.name for path in out.iterdir()) == sorted(["README.md", *(path.name for path in base.iterdir())])
    for path in base.iterdir():
        if path.suffix == ".safetensors":
            torch.testing.assert_close(load_file(out / path.name), load_file(path), rtol=0, atol=0)
        elif path.suffix == ".json":
            assert settings_in(out, path.name) == settings_in(base, path.name)
        else:
            assert (out / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("kind", ["mixtral", "gemma3", "qwen3_5"])
def test_a_trained_model_that_is_stored_in_another_form_scores_as_it_did(kind, corpus, chat_tokenizer, tmp_path):
    settings = save_base(kind, tmp_path / "base", chat_tokenizer) | {"data.train": corpus, "data.val": corpus}
    settings |= {"data.val_tokens": 64, "optim.lr": 1e-2, "optim.weight_decay": 0.5}
    out = exported(tmp_path, settings, dtype="fp32")
    scores = skerry.evaluate(out, {"val": corpus, "val_tokens": 64, "seq_len": 16}, compute={"precision": "fp32"})
    assert scores["val_loss"] == pytest.approx(events(tmp_path / "run", "eval")[-1]["val_loss"], rel=1e-5)
    before, after = (load_file(folder / "model.safetensors") for folder in (tmp_path / "base", out))
    for name, tensor in before.items():
        is_text = not any(word in name for word in ("vision", "visual", "projector"))
        assert torch.equal(tensor.float(), after[name]) != is_text, name


def test_weights_in_torchs_own_format_load(corpus, chat_tokenizer, tmp_path):
    settings = save_base("llama", tmp_path / "base", chat_tokenizer)
    weights = load_file(tmp_path / "base/model.safetensors")
    torch.save(weights, tmp_path / "base/pytorch_model.bin")
    (tmp_path / "base/model.safetensors").unlink()
    out = exported(tmp_path, settings, {"data.train": corpus, "optim.lr": 0})
    torch.testing.assert_close(load_file(out / "model.safetensors"), weights, rtol=0, atol=0)


def test_values_that_training_has_made_untrue_are_corrected(chats, chat_tokenizer, tmp_path):
    from transformers import AutoConfig, AutoTokenizer

    _, settings = chat_model("llama", tmp_path / "base", save_tokenizer(tmp_path / "plain", template=None))
    config = settings_in(tmp_path / "base") | {"max_position_embeddings": 32, "eos_token_id": 1}
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    (tmp_path / "base/generation_config.json").write_text(json.dumps({"eos_token_id": 1}))
    out = exported(tmp_path, settings, {"data.train": chats, "data.chat_template": TEMPLATE, "model.rope_theta": 9000})
    config = AutoConfig.from_pretrained(out)
    assert (config.max_position_embeddings, config.rope_parameters["rope_theta"]) == (64, 9000)
    assert settings_in(out, "generation_config.json")["eos_token_id"] == [1, 3]
    assert AutoTokenizer.from_pretrained(out).chat_template == TEMPLATE


@pytest.mark.parametrize(("kind", "lora"), [("llama", {}), ("phi", {"lora.rank": 2})], ids=str)
def test_added_tokens_grow_the_embedding(kind, lora, corpus, chat_tokenizer, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    base, settings = chat_model(kind, tmp_path / "base", chat_tokenizer)
    tokenizer = AutoTokenizer.from_pretrained(chat_tokenizer)
    tokenizer.add_tokens([f"buoy{number}" for number in range(20)])
    tokenizer.save_pretrained(tmp_path / "grown")
    out = exported(
        tmp_path, settings, lora, {"data.train": corpus, "data.tokenizer": tmp_path / "grown", "optim.lr": 0}
    )
    old = base.get_output_embeddings().weight
    new = AutoModelForCausalLM.from_pretrained(out).get_output_embeddings().weight
    assert len(new) == len(AutoTokenizer.from_pretrained(out)) == len(tokenizer) > len(old)
    assert torch.equal(new[: len(old)], old)
    torch.testing.assert_close(new[-1], old.mean(0))


def test_a_spare_token_past_the_embedding_changes_nothing(corpus, chat_tokenizer, tmp_path):
    from transformers import AutoTokenizer

    _, settings = chat_model("qwen3", tmp_path / "base", chat_tokenizer)
    tokenizer = AutoTokenizer.from_pretrained(chat_tokenizer)
    tokenizer.add_tokens([f"<spare{number}>" for number in range(20)], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "base")
    assert settings_in(exported(tmp_path, settings, {"data.train": corpus})) == settings_in(tmp_path / "base")


@pytest.mark.parametrize("options", [{"model_type": "bpe", "byte_fallback": True}, {"model_type": "unigram"}], ids=str)
def test_a_lone_sentencepiece_file_gives_its_own_ids_and_is_exported(options, corpus, documents, tmp_path):
    import sentencepiece

    file = tmp_path / "pieces/tokenizer.model"
    file.parent.mkdir()
    with open(file, "wb") as writer:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(documents), model_writer=writer, vocab_size=300, hard_vocab_limit=False, **options
        )
    texts = [text for text in documents[:20] if "\n" not in text]
    assert list(map(load_tokenizer(file).encode, texts)) == sentencepiece.SentencePieceProcessor(str(file)).encode(
        texts
    )
    out = exported(tmp_path, {"data.train": corpus, "data.tokenizer": file})
    assert (out / file.name).read_bytes() == file.read_bytes()


def test_a_failed_download_is_not_a_model_without_weights(monkeypatch):
    import huggingface_hub as hub

    def fail(*arguments, **options):
        raise OSError("the line went dead")

    monkeypatch.setattr(hub, "hf_hub_download", fail)
    with pytest.raises(skerry.InputError, match=r"cannot get model\.safetensors .* the line went dead"):
        ModelSource("some/model").weight_files()
