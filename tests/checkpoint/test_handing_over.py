"""Where an export goes, and what it takes along."""

import base64
import json

import pytest

import skerry
from skerry.cli import main
from skerry.storage.bucket import Bucket
from tests import command
from tests.chats import chat_model
from tests.data.servers import Hub

pytestmark = pytest.mark.slow
FILES = {"README.md", "LICENSE", "config.json", "generation_config.json", "model.safetensors"}
FILES |= {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}


@pytest.fixture(scope="module")
def run(chats, chat_tokenizer, tmp_path_factory):
    """The base's folder is also the run's, and holds private files."""
    folder = tmp_path_factory.mktemp("private")
    chat_model("llama", folder, chat_tokenizer)
    (folder / "README.md").write_text("---\nlicense: mit\n---\nThe base scores 99.\n")
    for name in ("LICENSE", "notes.txt", "vocab_drills.jsonl", "clean.py", "secret.json"):
        (folder / name).write_text("{}")
    (folder / "private.jsonl").write_bytes(chats.read_bytes())
    settings = {"model.name": folder, "run.dir": folder, "data.train": folder / "private.jsonl", "lora.rank": 2}
    skerry.train(settings | {"run.steps": 2, "compute.compile": False, "log.peak_tflops": 1})
    return folder


@pytest.mark.parametrize("adapter", [False, True])
def test_an_export_has_only_the_models_files_and_a_card_of_its_own(adapter, run, tmp_path):
    from huggingface_hub import ModelCard

    out = skerry.export(run, tmp_path / "out", adapter=adapter)
    assert adapter or {path.name for path in out.rglob("*")} == FILES
    card = ModelCard.load(out / "README.md")
    assert (card.data.license, card.data.library_name) == ("mit", "peft" if adapter else "transformers")
    assert f"{skerry.read_metrics(run, 'eval')[-1]['val_loss']:.4f}" in card.text
    assert "scores 99" not in card.text
    assert "private" not in card.content


def test_an_export_goes_to_a_bucket_and_overwrites_nothing(run, bucket, tmp_path):
    local = skerry.export(run, tmp_path / "out")
    objects = Bucket(f"{bucket}/release", 10)
    objects.upload("README.md", local / "README.md")  # All that an earlier try had uploaded.
    assert skerry.export(run, f"{bucket}/release") == f"{bucket}/release"
    assert {name: bytes(objects.get(name, 1 << 20)) for name in objects.sizes()} == {
        name: (local / name).read_bytes() for name in FILES
    }
    Bucket(f"{bucket}/other", 10).put("README.md", b"Someone's own.")
    for prefix in ("release", "other"):
        with pytest.raises(skerry.InputError, match="is not empty"):
            skerry.export(run, f"{bucket}/{prefix}")


@pytest.mark.parametrize(
    "words",
    [
        "export {run} --out https://example.invalid/model",
        "export {run} --out hf://no-user",
        "export {run} --out here --public",
        "train --run.dir s3://team/run",
        "train --checkpoint.stage_dir s3://team/run",
        "report {run} --out s3://team/report.html",
    ],
)
def test_a_url_never_becomes_a_folder(words, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(words.format(run=run).split()) == 2
    assert not list(tmp_path.iterdir())


class WritableHub(Hub):
    """One repository, which takes every file inline."""

    is_private = None

    def answer(self, path):
        siblings = [{"rfilename": name} for name in self.files]
        return 200, {}, json.dumps({"id": "me/mine", "private": self.is_private, "siblings": siblings}).encode()

    def posted(self, path, body):
        if path.endswith("/repos/create"):
            asked = json.loads(body)
            if self.is_private is None:
                self.is_private = asked.get("private", asked.get("visibility") == "private")
            return {"url": f"{self.url}/me/mine"}
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            return {"files": [{"path": own["path"], "uploadMode": "regular", "shouldIgnore": False} for own in files]}
        for line in body.splitlines() if "/commit/" in path else []:
            kind, value = json.loads(line).values()
            if kind == "file":
                self.files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "deletedFile":
                del self.files[value["path"]]
        return {"commitUrl": f"{self.url}/me/mine/commit/{'0' * 40}", "commitOid": "0" * 40}


def test_an_export_to_the_hub_is_private_unless_asked_and_replaces_an_earlier_one(run, tmp_path):
    local = skerry.export(run, tmp_path / "out")
    with WritableHub(tmp_path / "home") as hub:
        others = {"notes.md": b"Mine.", "older/model.safetensors": b"Kept."}
        hub.files = {"adapter_config.json": b"{}", "model-00001-of-00002.safetensors": b""} | others
        words = ["export", run, "--out", "hf://me/mine"]
        env = hub.env | {"HF_TOKEN": "hf_dummy"}
        command.skerry(*words, env=env)
        assert hub.is_private
        assert hub.files == {name: (local / name).read_bytes() for name in FILES} | others

        hub.is_private = False
        hub.files = {}
        assert "Give --public" in command.skerry(*words, env=env, status=2).stderr
        assert not hub.files
