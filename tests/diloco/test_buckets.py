"""Buckets and folders as they really behave."""

import errno
import os
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from skerry.cli import main
from skerry.errors import Unavailable
from skerry.storage import bucket
from skerry.storage.bucket import Bucket
from tests.command import TINY, flags


class _Handler(BaseHTTPRequestHandler):
    """It answers as S3 does to one who may list only a prefix: a missing key is forbidden."""

    def do_GET(self):
        server = self.server
        url = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        if self.headers["x-amz-security-token"] == "expired":
            return self.refuse(400, "ExpiredToken")
        if "list-type" not in query:
            return self.refuse(*server.refusal)
        keys = [key for key in server.keys if key.startswith(query["prefix"]) and key > query.get("start-after", "")]
        facts = "<Size>1</Size><LastModified>2026-01-01T00:00:00Z</LastModified>"
        listed = "".join(f"<Contents><Key>{key}</Key>{facts}</Contents>" for key in sorted(keys))
        return self.reply(200, f"<ListBucketResult>{listed}</ListBucketResult>")

    def refuse(self, status, code):
        self.reply(status, f"<Error><Code>{code}</Code></Error>")

    def reply(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def s3(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.keys = []
        server.refusal = 403, "AccessDenied"
        credentials = tmp_path / "credentials"
        keys = "[default]\naws_access_key_id = dummy\naws_secret_access_key = dummy\naws_session_token = "
        server.renew = lambda token: credentials.write_text(keys + token)
        server.renew("first")
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(credentials))
        monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield server
        server.shutdown()


def test_a_forbidden_key_counts_as_missing_only_if_it_is_not_listed(s3):
    s3.keys = ["run/log/1", "run/log/1/x", "run/log/10", "run/log/2"]
    store = Bucket("s3://bucket/run", 5)
    assert [store.get(key, 9) for key in ("run", "log/0", "log/20", "log/3")] == [None] * 4
    for key in ("log/1", "log/10"):
        with pytest.raises(Unavailable, match="403"):
            store.get(key, 9)


@pytest.mark.parametrize(("code", "is_final"), [("RequestTimeout", False), ("InvalidRequest", True)])
def test_not_every_400_is_a_refusal(s3, code, is_final):
    s3.keys = ["run/key"]
    s3.refusal = 400, code
    with pytest.raises(Unavailable, match=code) as failure:
        Bucket("s3://bucket/run", 5).get("key", 9)
    assert failure.value.denied == is_final


def test_renewed_credentials_are_read_after_a_refusal(s3, monkeypatch):
    monkeypatch.setattr(bucket, "_BETWEEN_RENEWALS", timedelta())
    s3.keys = ["run/key"]
    s3.renew("expired")
    store = Bucket("s3://bucket/run", 5)
    with pytest.raises(Unavailable, match="ExpiredToken"):
        store.sizes()
    s3.renew("fresh")
    with pytest.raises(Unavailable, match="ExpiredToken"):
        store.sizes()
    assert store.sizes() == {"key": 1}


def test_a_stores_folders_are_as_open_to_other_users_as_its_top_one(tmp_path):
    tmp_path.chmod(0o777)
    Bucket(str(tmp_path), 5).put("id/log/0", b"")
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "id", tmp_path / "id/log")} == {0o777}


@pytest.mark.parametrize("fault", ["cannot write to", "hard link"])
def test_a_folder_that_cannot_be_a_store_is_refused_for_its_reason(tmp_path, monkeypatch, capsys, fault):
    def no_links(*paths):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    (tmp_path / "store/id/log").mkdir(parents=True)
    if fault == "hard link":
        monkeypatch.setattr(os, "link", no_links)
    else:  # The tests may run as root, whom no mode stops.
        monkeypatch.setattr(os, "access", lambda path, mode: not str(path).endswith("id/log"))
    assert main(["train", *flags(TINY | {"diloco.store": tmp_path / "store", "run.dir": tmp_path / "run"})]) == 2
    assert fault in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
