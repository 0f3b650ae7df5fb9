"""Settings that every test shares."""

import gc
import json
import os
import random
import threading
from contextlib import nullcontext

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("HF_HUB_OFFLINE", "1")
# So that the tests are the same on every CPU. Those of the defaults take each precision in turn.
os.environ.setdefault("SKERRY_TEST_CPU_PRECISION", "fp32")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Hundreds of processes start. Without these two, each compiles Skerry's source, and tries out the CPU's vector units.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
# With torch and transformers loaded, a full collection takes a third of a second.
gc.set_threshold(100_000)
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# That tier needs another build of torch, which `start.py test --null-cuda` sets up.
collect_ignore = [] if "NULL_CUDA" in os.environ else ["null_cuda"]


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["SKERRY_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def documents():
    """Seeded text of very uneven lengths."""
    generator = random.Random(0)
    words = ["skerry", "island", "the", "sea", "naïve", "tide,", '"rock"', "gull;", "wind\n", "of", "a"]
    return [" ".join(generator.choices(words, k=generator.choice([1, 2, 3, 8, 30]))).strip() for _ in range(300)]


@pytest.fixture(scope="session")
def corpus(documents, tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "corpus.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    return path


@pytest.fixture(scope="session")
def tokenizer_dir(documents, tmp_path_factory):
    """A small BPE with a BOS, an EOS and one added token."""
    import tokenizers

    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(documents, 280, show_progress=False, special_tokens=["<s>", "</s>"])
    backend.add_tokens(["<added>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    folder = tmp_path_factory.mktemp("tokenizer")
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture
def bucket(monkeypatch):
    """An empty bucket on an S3-compatible server on loopback."""
    import fsspec
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    # moto checks for a key and then writes it, so two creates could both win.
    lock, serve = threading.Lock(), server._server.app

    def one_create_at_a_time(request, respond):
        # A key for one prefix has no right to the bucket itself.
        is_outside = "/" not in request["PATH_INFO"].strip("/") and "prefix=mine" not in request["QUERY_STRING"]
        if is_outside and "=limited/" in request.get("HTTP_AUTHORIZATION", ""):
            respond("403 Forbidden", [])
            return [b"<Error><Code>AccessDenied</Code></Error>"]
        with lock if "HTTP_IF_NONE_MATCH" in request else nullcontext():
            return serve(request, respond)

    server._server.app = one_create_at_a_time
    settings = {"ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}", "EC2_METADATA_DISABLED": "true"}
    for name, value in (settings | {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    fsspec.filesystem("s3").mkdir(name := f"bucket-{server.get_host_and_port()[1]}")
    yield f"s3://{name}"
    server.stop()


@pytest.fixture(scope="session")
def chat_tokenizer(tmp_path_factory):
    from tests.chats import save_tokenizer

    return save_tokenizer(tmp_path_factory.mktemp("chat-tokenizer"))


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    from tests.chats import made_up, write_chats

    return write_chats(tmp_path_factory.mktemp("chats") / "chats.jsonl", made_up(60))
