"""The bucket's calls, on a folder and on an S3 server."""

import socket
from types import SimpleNamespace

import pytest
from obstore.exceptions import PermissionDeniedError

from skerry import InputError
from skerry.errors import Unavailable
from skerry.storage import urls
from skerry.storage.bucket import Bucket, Oversized


@pytest.mark.parametrize("kind", ["folder", pytest.param("s3", marks=pytest.mark.slow)])
def test_a_folder_and_s3_behave_alike(kind, tmp_path, request):
    bucket = Bucket(str(tmp_path / "new") if kind == "folder" else request.getfixturevalue("bucket") + "/run/", 30)
    assert (bucket.get("log/1", 9), bucket.sizes(), bucket.get_range("log/1", 0, 1)) == (None, {}, None)
    assert [bucket.create("log/1", body) for body in (b"first", b"second")] == [True, False]
    bucket.put("logs/1", b"other")
    assert (bucket.get("log/1", 5), bucket.sizes("log")) == (b"first", {"log/1": 5})
    assert [bucket.get_range("log/1", *span) for span in ((1, 3), (3, 9), (7, 9))] == [b"ir", b"st", b""]
    with pytest.raises(Oversized):
        bucket.get("log/1", 4)
    bucket.delete(["log/1", "log/2"])
    assert bucket.sizes() == {"logs/1": 5}


@pytest.mark.slow
def test_a_missing_key_is_told_from_a_denied_one_by_listing(bucket, monkeypatch):
    own = Bucket(f"{bucket}/run", 30)
    for key in ("log/10", "log/11", "log/110"):
        own.put(key, b"x")

    def denied(key):
        raise PermissionDeniedError("status code: 403 Forbidden: <Code>AccessDenied</Code> <Key>hunter2</Key>")

    client = own._client()
    monkeypatch.setattr(own, "_client", lambda: SimpleNamespace(get=denied, list=client.list))
    assert [own.get(key, 9) for key in ("log/1", "log/12", "run")] == [None] * 3
    with pytest.raises(Unavailable, match=r"^403 Forbidden \(AccessDenied\)$"):
        own.get("log/11", 9)


@pytest.fixture
def closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


def test_s3_takes_a_profile_and_says_when_there_are_no_credentials(tmp_path, monkeypatch, closed_port):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_ENDPOINT_URL", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / name))
    with pytest.raises(InputError, match="no credentials"):
        Bucket("s3://bucket/run", 5)
    profile = f"[default]\nendpoint_url = {closed_port}\naws_access_key_id = a\naws_secret_access_key = b\n"
    (tmp_path / "AWS_CONFIG_FILE").write_text(profile)
    with pytest.raises(Unavailable, match="no connection") as error:
        Bucket("s3://bucket/run", 5).get("run", 9)
    assert not error.value.denied


def test_a_failed_request_to_azure_does_not_show_its_signature(monkeypatch, closed_port):
    settings = {"STORAGE_ACCOUNT_NAME": "account", "STORAGE_ENDPOINT": closed_port, "STORAGE_SAS_KEY": "sig=hunter2"}
    for name, value in settings.items():
        monkeypatch.setenv(f"AZURE_{name}", value)
    with pytest.raises(Unavailable) as error:
        Bucket("az://container/run", 5).put("run", b"")
    assert "hunter2" not in str(error.value)


@pytest.mark.slow
def test_a_url_names_a_file_a_folder_or_a_glob_whatever_its_keys_hold(bucket):
    keys = ["data/a b#1?.txt", "data/deep/c%20.txt", "data/e.csv", "database.txt"]
    for key in keys:
        Bucket(bucket, 30).put(key, key.encode())
    expected = {"data": keys[:3], "data/": keys[:3], "data/*.txt": keys[:1], "**/*.txt": [*keys[:2], keys[3]]}
    for path, found in (expected | {keys[1]: keys[1:2]}).items():
        assert list(urls.matches(f"{bucket}/{path}").files) == [f"{bucket}/{key}" for key in found], path
    assert urls.matches(f"{bucket}/data/").folder == f"{bucket}/data"
    with pytest.raises(FileNotFoundError):
        urls.matches(f"{bucket}/dat")


@pytest.mark.slow
def test_a_download_from_a_bucket_goes_on_from_where_it_was_cut(bucket, tmp_path, monkeypatch):
    content = bytes(range(256)) * 4000
    objects = Bucket(bucket, 30)
    objects.put("file", content)
    monkeypatch.setattr("skerry.storage.bucket._LARGEST_COPY", 1000)
    objects.copy("file", "copy")
    starts, stream = [], Bucket.stream

    def cut(self, key, start):
        starts.append(start)
        yield (rest := b"".join(stream(self, key, start)))[:400_000]
        if len(rest) > 400_000:
            raise Unavailable("no connection")

    monkeypatch.setattr(Bucket, "stream", cut)
    urls.download(f"{bucket}/copy", tmp_path / "file", retries=0)
    assert (tmp_path / "file").read_bytes() == content
    assert starts == [0, 399_999, 799_998]
