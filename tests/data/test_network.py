"""Data and models from servers as they really behave."""

import gzip
import json
import subprocess
import sys
import threading
import zipfile

import pytest

import skerry
from skerry.cli import main
from tests import command
from tests.chats import chat_model
from tests.command import TINY, events, flags
from tests.data.servers import Hub, Web
from tests.data.stores import stream_of, tokens_of
from tests.ranks import configure

pytestmark = pytest.mark.slow


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


@pytest.fixture
def web(documents, tmp_path, monkeypatch):
    monkeypatch.setenv("SKERRY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Web({"/a.jsonl": jsonl(documents), "/a b.jsonl.gz": gzip.compress(jsonl(documents))}) as server:
        server.files["/get"] = server.files["/a.jsonl"]
        yield server


@pytest.mark.parametrize(
    "form", ["a.jsonl?download=true", "a.jsonl#top", "a%20b.jsonl.gz?v=1.txt", "get?f=a.jsonl&v=2"]
)
def test_a_urls_form_does_not_change_how_it_is_read(form, web, documents):
    assert stream_of({"data.train": f"{web.url}/{form}"}) == tokens_of(documents)


def test_a_url_keeps_its_host_and_its_archive(tmp_path):
    from pyftpdlib import authorizers, handlers, servers

    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.jsonl").write_bytes(jsonl(["sea"]))
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.write(tmp_path / "data/a.jsonl", "a.jsonl")
    assert stream_of({"data.train": f"zip://*.jsonl::file://{tmp_path}/all.zip"}) == tokens_of(["sea"])

    handler = type("Handler", (handlers.FTPHandler,), {"authorizer": authorizers.DummyAuthorizer()})
    handler.authorizer.add_user("me", "secret", str(tmp_path))
    with servers.FTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        for path in ("data", "data/*.jsonl", "data/a.jsonl"):
            assert stream_of({"data.train": f"ftp://me:secret@127.0.0.1:{server.address[1]}/{path}"}) == tokens_of(
                ["sea"]
            )


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_download_that_is_cut_goes_on_where_it_was(takes_ranges, web, documents):
    web.takes_ranges = takes_ranges
    web.files["/a.jsonl"] *= 250
    web.cuts = [3_000_000]  # More than the client buffers, and drops when the line is cut.
    assert stream_of({"data.train": f"{web.url}/a.jsonl"}) == tokens_of(documents) * 250
    assert [bool(headers["Range"]) for method, _, headers in web.requests if method == "GET"] == [False, True]


def test_a_busy_server_is_asked_again_and_a_missing_file_is_not(web, documents):
    web.refusals = [(503, {"Retry-After": 0}, b"")] * 3
    assert stream_of({"data.train": f"{web.url}/a.jsonl"}) == tokens_of(documents)
    with pytest.raises(skerry.InputError, match="no such file"):
        stream_of({"data.train": f"{web.url}/b.jsonl"})
    web.refusals = [(429, {"Retry-After": 0}, b"")] * 9
    with pytest.raises(skerry.RunError, match="after 2 tries: HTTP 429"):
        stream_of({"data.train": f"{web.url}/get", "data.retries": 1})


def test_the_proxy_is_used_and_a_download_has_no_time_limit(web, documents, monkeypatch):
    from skerry.storage.urls import filesystem_of

    monkeypatch.setenv("http_proxy", web.url)
    monkeypatch.setenv("no_proxy", "")
    url = "http://127.0.0.1:9/a.jsonl"
    assert stream_of({"data.train": url}) == tokens_of(documents)
    assert filesystem_of(url)[0].client_kwargs["timeout"].total is None


def test_a_password_is_sent_and_is_kept_nowhere_and_cached_tokens_need_no_server(web, tmp_path, capsys):
    private = web.url.replace("://", "://me:hunter2@") + "/a.jsonl?token=hunter2"
    settings = {"run.dir": tmp_path / "run", "run.steps": 2, "log.trackers": ["csv", "tensorboard"]}
    assert skerry.train(configure(settings, {"data.train": private, "data.val": private, "data.val_tokens": 64})) == 0
    assert all(headers["Authorization"] for _, _, headers in web.requests)
    with pytest.raises(skerry.InputError, match="keeps no password"):
        skerry.train(tmp_path / "run")
    with pytest.raises(skerry.InputError) as caught:
        skerry.train(configure({"data.train": private.replace("a.jsonl", "b.jsonl")}))
    kept = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(
        b"hunter2" in text for text in [*kept, str(capsys.readouterr()).encode(), str(caught.value).encode()]
    )

    public = configure(
        {"run.dir": tmp_path / "public", "run.steps": 2, "data.train": f"{web.url}/a.jsonl", "data.retries": 0}
    )
    assert skerry.train(public.replace(run={"stop_after": 1})) == 0
    web.__exit__()
    assert skerry.train(public) == 0


def test_a_run_keeps_its_commits_asks_once_and_resumes_with_no_hub(documents, chat_tokenizer, tmp_path):
    _, model = chat_model("llama", tmp_path / "base", chat_tokenizer)
    files = {path.name: path.read_bytes() for path in (tmp_path / "base").iterdir()}
    files["README.md"] = b"---\nconfigs:\n- config_name: default\n  data_files: '*.jsonl'\n---\n"
    settings = (
        TINY | model | {"model.name": "some/model", "data.train": "some/text", "data.stream": True, "run.steps": 4}
    )
    run = flags(settings | {"run.dir": tmp_path / "run"})
    with Hub(tmp_path / "home") as hub:
        env = hub.env | {"SKERRY_CACHE": str(tmp_path / "cache")}
        first = hub.commit(files | {"a.jsonl": jsonl(documents), "LICENSE": b"The first."})
        hub.refusals = [(429, {"Retry-After": 0}, b"")] * 2
        command.skerry("train", *run, "--run.stop_after", 2, env=env)
        hub.commit(files | {"a.jsonl": jsonl(["another"])})
        hub.requests.clear()
        command.skerry("train", *run, env=env)
        assert [path for _, path, _ in hub.requests] == []
        command.skerry("export", tmp_path / "run", "--out", tmp_path / "out", env=env)
        assert (tmp_path / "out/LICENSE").read_bytes() == b"The first."

        pinned = flags(settings | {"run.dir": tmp_path / "pinned", "data.revision": first, "parallel.nproc": 2})
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr",
            "127.0.0.1",
            "--nproc-per-node",
            "2",
        ]
        subprocess.run([*torchrun, "-m", "skerry", "train", *pinned], env=env, check=True)
        asked = [(method, path) for method, path, _ in hub.requests if "/main/" in path]
        assert len(asked) == len(set(asked)) > 0
        losses = [[step["loss"] for step in events(tmp_path / name, "step")] for name in ("run", "pinned")]
        assert losses[0] == pytest.approx(losses[1], rel=1e-5)

        words = ["prepare", "some/text", "--tokenizer", "gated/tokenizer", "--show"]
        assert "HF_TOKEN" in command.skerry(*words, env=env, status=2).stderr


@pytest.mark.parametrize("stream", [None, True])
def test_prepared_data_at_a_url_has_the_length_of_its_folder(stream, web, corpus, tmp_path):
    assert main(["prepare", str(corpus), "--tokenizer", "bytes", "--out", str(tmp_path / "data")]) == 0
    files = [path for path in (tmp_path / "data").rglob("*") if path.is_file()]
    web.files |= {f"/{path.relative_to(tmp_path)}": path.read_bytes() for path in files}
    settings = {"run.epochs": 1, "data.batch_size": 64}
    skerry.train(configure(settings, {"data.train": tmp_path / "data", "run.dir": tmp_path / "here"}))
    remote = {"data.train": f"{web.url}/data", "data.stream": stream, "run.dir": tmp_path / "there"}
    skerry.train(configure(settings, remote))
    assert command.hashes(tmp_path / "there") == command.hashes(tmp_path / "here")


def test_a_web_servers_index_page_is_not_trained_on(web, tmp_path):
    answer = web.answer
    web.answer = lambda path: (200, {"Content-Type": "text/html"}, b"<ul>") if path == "/books/" else answer(path)
    with pytest.raises(skerry.InputError, match="a web page that lists a folder"):
        skerry.train(configure({"data.train": f"{web.url}/books/", "run.dir": tmp_path}))
