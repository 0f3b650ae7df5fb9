import threading
import time
from contextlib import closing

import pytest

from skerry.diloco.client import Client, FetchError, Want
from skerry.diloco.secret import Keys
from skerry.diloco.server import Server, Shelf

SECRET, BLOB = "a secret that is long enough", bytes(range(256)) * 2000


@pytest.fixture
def served():
    shelf = Shelf()
    shelf.put("group/blob", BLOB)
    with (
        closing(Server(shelf, "127.0.0.1", 0, Keys(SECRET), None)) as server,
        closing(Client(Keys(SECRET), 4, 1.0)) as client,
    ):
        yield shelf, f"127.0.0.1:{server.port}", client


def test_ranges_arrive_whole_and_sizes_are_checked(served):
    _, address, client = served
    wants = [Want(address, "group/blob", 300_000, start, start + 300_000) for start in range(0, 600_000, 100_000)]
    assert {want.start: blob.tobytes() for want, blob in client.fetch(wants)} == {
        w.start: BLOB[w.start : w.stop] for w in wants
    }
    with pytest.raises(FetchError, match="512000 bytes, and may be 1000"):
        client.get(address, "group/blob", 1000)
    with pytest.raises(FetchError, match="does not have"):
        client.get(address, "group/other", 1000)


@pytest.mark.parametrize("secret", [None, "another secret, long enough"])
def test_a_peer_without_the_secret_gets_nothing(served, secret):
    with closing(Client(secret and Keys(secret), 1, 1.0)) as stranger, pytest.raises(FetchError):
        stranger.get(served[1], "group/blob", len(BLOB))


def test_a_fetch_waits_while_its_peer_works_and_no_longer(served):
    shelf, address, client = served
    shelf.expect("+working")
    threading.Timer(1.5, shelf.put, ["+working/share", b"late"]).start()
    assert client.get(address, "+working/share", 10).tobytes() == b"late"
    with pytest.raises(FetchError, match="nothing came"):
        client.get(address, "+never begun/share", 10)
    shelf.close("+working")
    with pytest.raises(FetchError) as error:
        client.get(address, "+working/other", 10)
    assert error.value.lacking


def test_a_slow_link_that_makes_progress_is_not_given_up():
    shelf = Shelf()
    shelf.put("group/blob", BLOB)
    with closing(Server(shelf, "127.0.0.1", 0, None, 300_000)) as server, closing(Client(None, 1, 1.0)) as client:
        started = time.monotonic()
        assert client.get(f"127.0.0.1:{server.port}", "group/blob", len(BLOB)).tobytes() == BLOB
    assert time.monotonic() - started > 1.5  # The cap held, so the fetch outlasted its stall timeout.
