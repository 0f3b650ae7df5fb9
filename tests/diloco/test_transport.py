import threading
import time
from contextlib import closing

import pytest

from skerry.diloco.direct.blobs import BlobTable
from skerry.diloco.direct.grpc_client import Client
from skerry.diloco.direct.grpc_server import Server
from skerry.diloco.direct.network import FetchError, Request, fetch_one
from skerry.diloco.secret import Keys

SECRET, BLOB = "a secret that is long enough", bytes(range(256)) * 2000


def get(client, *request):
    return fetch_one(client, Request(*request))


@pytest.fixture
def served():
    blobs = BlobTable()
    blobs.put("group/blob", BLOB)
    with (
        closing(Server(blobs, "127.0.0.1", 0, Keys(SECRET), None)) as server,
        closing(Client(Keys(SECRET), 4, 1.0)) as client,
    ):
        yield blobs, f"127.0.0.1:{server.port}", client


def test_ranges_arrive_whole_and_sizes_are_checked(served):
    _, address, client = served
    requests = [Request(address, "group/blob", 300_000, start, start + 300_000) for start in range(0, 600_000, 100_000)]
    assert {request.start: blob.tobytes() for request, blob in client.fetch(requests)} == {
        w.start: BLOB[w.start : w.stop] for w in requests
    }
    with pytest.raises(FetchError, match="512000 bytes, and may be 1000"):
        get(client, address, "group/blob", 1000)
    with pytest.raises(FetchError, match="does not have"):
        get(client, address, "group/other", 1000)


@pytest.mark.parametrize("secret", [None, "another secret, long enough"])
def test_a_peer_without_the_secret_gets_nothing(served, secret):
    with closing(Client(secret and Keys(secret), 1, 1.0)) as stranger, pytest.raises(FetchError):
        get(stranger, served[1], "group/blob", len(BLOB))


@pytest.mark.slow
def test_a_fetch_waits_while_its_peer_works_and_no_longer(served):
    blobs, address, client = served
    blobs.open_group("+working")
    threading.Timer(1.5, blobs.put, ["+working/share", b"late"]).start()
    assert get(client, address, "+working/share", 10).tobytes() == b"late"
    with pytest.raises(FetchError, match="nothing came"):
        get(client, address, "+never begun/share", 10)
    blobs.close_group("+working")
    with pytest.raises(FetchError) as error:
        get(client, address, "+working/other", 10)
    assert error.value.lacking


def test_a_slow_link_that_makes_progress_is_not_given_up():
    blobs = BlobTable()
    blobs.put("group/blob", BLOB)
    with closing(Server(blobs, "127.0.0.1", 0, None, 300_000)) as server, closing(Client(None, 1, 1.0)) as client:
        started = time.monotonic()
        assert get(client, f"127.0.0.1:{server.port}", "group/blob", len(BLOB)).tobytes() == BLOB
    assert time.monotonic() - started > 1.5  # The cap held, so the fetch outlasted its stall timeout.
