"""The coordinator's server and its client, and reading from island to island."""

import time
from contextlib import ExitStack, closing

import pytest

from skerry.config.diloco import DilocoConfig
from skerry.diloco.log.records import Link
from skerry.diloco.transport import client
from skerry.diloco.transport.client import Client
from skerry.diloco.transport.peers import Serving, Sources
from skerry.diloco.transport.probe import probe
from skerry.diloco.transport.secret import Credentials
from skerry.diloco.transport.server import Server, listen, store_routes
from skerry.diloco.transport.store import Store
from skerry.errors import Unavailable
from skerry.storage.bucket import Bucket, Oversized
from tests.command import wait_for

OURS = Credentials("a secret that is long enough")
THEIRS = Credentials("another secret, long enough")


@pytest.fixture
def serve(tmp_path):
    def start(credentials):
        listener = listen("127.0.0.1", 0, "")
        stack.enter_context(closing(Server(listener, store_routes(Bucket(str(tmp_path / "log"), 5), 7), credentials)))
        return f"127.0.0.1:{listener.getsockname()[1]}"

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize(("servers", "clients"), [(OURS, OURS), (None, None), (None, OURS)])
def test_a_coordinator_behaves_as_a_bucket_does(serve, servers, clients):
    remote = Client(serve(servers), clients, 5)
    assert (remote.get("log/1", 9), remote.sizes(), remote.get_range("log/1", 0, 1)) == (None, {}, None)
    assert [remote.create("log/1", body) for body in (b"first", b"second")] == [True, False]
    remote.put("logs/1", large := bytes(range(256)) * 20_000)
    assert (remote.get("log/1", 5), remote.sizes("log"), remote.get("logs/1", 1 << 23)) == (
        b"first",
        {"log/1": 5},
        large,
    )
    assert [remote.get_range("log/1", *span) for span in ((1, 3), (3, 9), (7, 9))] == [b"ir", b"st", b""]
    with pytest.raises(Oversized):
        remote.get("log/1", 4)
    remote.delete(["log/1", "log/2", "logs/1"])
    assert probe(remote, 1 << 16).up > 0
    assert (remote.sizes(), remote.heartbeat_timeout()) == ({}, 7)


@pytest.mark.parametrize(("credentials", "reason"), [(None, "is not set here"), (THEIRS, "another SKERRY_SECRET")])
def test_a_client_without_the_secret_is_told_so(serve, credentials, reason):
    with pytest.raises(Unavailable, match=reason) as error:
        Client(serve(OURS), credentials, 5).sizes()
    assert error.value.denied


def test_a_client_that_trusts_the_server_still_needs_the_secret(serve, tmp_path, monkeypatch):
    trusting = THEIRS.tls(is_server=False)
    trusting.verify_mode = client.ssl.CERT_NONE
    monkeypatch.setattr(THEIRS, "tls", lambda is_server: trusting)
    with pytest.raises(Unavailable):
        Client(serve(OURS), THEIRS, 5).put("run", b"theirs")
    assert not (tmp_path / "log").exists()


def test_beyond_loopback_an_island_with_a_secret_takes_no_plain_answer(serve, monkeypatch):
    monkeypatch.setattr(client, "is_loopback", lambda host: False)
    with pytest.raises(Unavailable, match="started without"):
        Client(serve(None), OURS, 5).sizes()


def test_no_key_leads_out_of_the_coordinators_folder(serve, tmp_path):
    (tmp_path / "private").write_text("private")
    remote = Client(serve(None), None, 5)
    remote.put("run", b"")
    assert [remote.get(key, 99) for key in ("../private", "%2e%2e/private", "..%2fprivate")] == [None] * 3
    with pytest.raises(Unavailable):
        remote.sizes("..")


@pytest.mark.parametrize(
    ("store_rate", "follows", "served", "source"),
    [
        (1e3, True, b"peer", b"peer"),
        (1e15, True, b"peer", b"disk"),
        (1e15, False, b"peer", b"peer"),
        (1e3, True, b"torn", b"disk"),
        (1e3, True, None, b"disk"),
    ],
    ids=["slow store", "quick store", "told to", "bad bytes", "not there"],
)
def test_an_object_comes_from_the_quicker_source_and_else_from_the_store(tmp_path, store_rate, follows, served, source):
    def checked(raw):
        if raw == b"torn":
            raise ValueError("it does not match its checksum")
        return bytes(raw)

    config = DilocoConfig(store=str(tmp_path), advertise="127.0.0.1", follow_links=follows)
    store = Store(config)
    store.bucket.put("object", b"disk")
    sources = Sources(config, store, update_bytes=1)
    sources.store_link = Link(1, store_rate, 0.0 if store_rate > 1e9 else 9.0)
    with closing(Serving(config, store, rank=0)) as serving:
        if served:
            serving.add("object", served)
        sources.meet([serving.address])
        wait_for(lambda: sources._peers[serving.address].link)
        assert sources.read(serving.address, "object", 0, 4, checked) == source
    assert sources.read(serving.address, "object", 0, 4, checked) == b"disk"


def test_serving_keeps_to_the_upload_limit(tmp_path):
    config = DilocoConfig(store=str(tmp_path), advertise="127.0.0.1", max_upload_mbit=8)
    with closing(Serving(config, Store(config), rank=0)) as serving:
        serving.add("object", bytes(300_000))
        started = time.monotonic()
        assert len(Client(serving.address, None, 5).get_range("object", 0, 300_000)) == 300_000
    assert time.monotonic() - started >= 0.3
