"""What comes out of a store is checked, and what goes in gives nothing away."""

import json
import shutil
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry import Config, InputError, RunError
from skerry.cli import main
from skerry.cli.stores import config_to_join, open_store
from skerry.diloco.transport import sealing
from skerry.diloco.transport.probe import probe
from skerry.diloco.transport.sealing import Sealer
from skerry.diloco.transport.secret import Credentials
from skerry.errors import Unavailable
from skerry.storage.bucket import Bucket
from tests.command import TINY, flags
from tests.diloco.test_meeting import assert_same_weights
from tests.diloco.threads import Sites

SECRET = "a secret of the run, for tests"
SEALERS = [Sealer(None), Sealer(Credentials(SECRET))]


@given(st.sampled_from(SEALERS), st.binary(max_size=200), st.integers(0, 10_000), st.integers(0, 7))
def test_no_flipped_bit_cut_or_other_key_passes(sealer, content, at, bit):
    sealed = sealer.seal("log/1", content)
    assert sealer.open("log/1", memoryview(sealed)) == content
    flipped = bytearray(sealed)
    flipped[at % len(sealed)] ^= 1 << bit
    for key, raw in (("log/1", flipped), ("log/1", sealed[: at % len(sealed)]), ("log/2", sealed)):
        with pytest.raises(ValueError, match=r"\w"):
            sealer.open(key, memoryview(raw))


@pytest.fixture
def sites(tmp_path, monkeypatch):
    """With a finished, encrypted run."""
    monkeypatch.setenv("SKERRY_SECRET", SECRET)
    with Sites(tmp_path) as sites:
        sites.first = sites.train("first-island")
        yield sites


def test_with_a_secret_every_object_is_encrypted(sites, monkeypatch):
    files = [path for path in sites.folder.rglob("*") if path.is_file()]
    assert {path.relative_to(sites.folder).parts[0] for path in files} == {"run", "origins", sites.path("").name}
    for path in files:
        assert path.read_bytes().startswith(b"skerry\2\1")
        assert b"\x28\xb5\x2f\xfd" not in path.read_bytes()[:64]
    monkeypatch.setenv("SKERRY_SECRET", SECRET + "?")
    with pytest.raises(InputError, match="another SKERRY_SECRET"):
        sites.train("b")
    monkeypatch.delenv("SKERRY_SECRET")
    with pytest.raises(InputError, match="it is encrypted, and SKERRY_SECRET is not set"):
        sites.train("b")


def flip(path):
    raw = bytearray(path.read_bytes())
    raw[len(raw) // 2] ^= 1
    path.write_bytes(raw)


def only(folder):
    (path,) = folder.iterdir()
    return path


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda store: flip(only(store / "updates/1")), "update in record 2.*altered"),
        (lambda store: shutil.copy(only(store / "updates/0"), only(store / "updates/1")), "update in record 2"),
        (lambda store: only(store / "updates/1").write_bytes(b""), "update in record 2"),
        (lambda store: shutil.copy(store / "log/1", store / "log/2"), "log/2 is refused"),
        (lambda store: (store / "log/2").write_bytes(bytes(1 << 25)), "log/2 is refused: it has 33,554,432 bytes"),
    ],
    ids=["altered", "swapped", "cut", "swapped record", "oversized"],
)
@pytest.mark.slow
def test_a_damaged_object_is_never_applied(sites, monkeypatch, capsys, damage, reason):
    monkeypatch.setattr("skerry.diloco.log.follower.LONGEST_PAUSE", 0.01)
    damage(sites.path(""))
    with pytest.raises(RunError, match=reason):
        sites.train("b")
    assert main(["verify", str(sites.folder)]) == 1
    assert "refused" in capsys.readouterr().err


def test_another_runs_object_with_the_same_key_and_secret_is_refused(sites, tmp_path):
    with Sites(tmp_path / "other") as other:
        other.train("first-island")
    shutil.copy(other.path("log/2"), sites.path("log/2"))
    with pytest.raises(RunError, match="log/2 is refused"):
        sites.train("b")


def test_verify_finds_a_wrong_digest_and_an_island_trusts_its_own_replay(sites, capsys):
    store = open_store(str(sites.folder))
    store.write(store.run().keys.record(2), replace(sites.records()[2], before="0" * 32))
    assert main(["verify", str(sites.folder)]) == 1
    assert "record 2 expects the digest 0000" in capsys.readouterr().err
    assert_same_weights(sites.train("b"), sites.first)


def test_an_update_that_is_damaged_before_its_turn_is_left_out(tmp_path):
    with Sites(tmp_path, {"diloco.delay": 0}) as sites:
        sites.train("a", stop_at=2)
        flip(only(sites.path("updates/0")))
        assert [event["islands"] for event in sites.train("b").rounds] == [["b"]] * 3


@pytest.mark.parametrize("kind", ["updates", "means"])
def test_with_shares_a_damaged_upload_stops_no_one(tmp_path, monkeypatch, kind):
    def damaging(method):
        def upload(self, key, body):
            is_hit = f"/{kind}/1/" in key and next(hits, False)
            return method(self, key, body[:-1] + bytes([body[-1] ^ 1]) if is_hit else body)

        return upload

    hits = iter([True])
    for name in ("put", "create"):
        monkeypatch.setattr(Bucket, name, damaging(getattr(Bucket, name)))
    with Sites(tmp_path, {"diloco.pacing": False, "diloco.codec": "int4"}) as sites:
        islands = sites.run("abcd")
        newcomer = sites.train("newcomer")
    assert not list(hits)
    assert [sorted(merge.updates) for merge in sites.merges() if merge.shares] == [list("abcd")] * 3
    for island in islands.values():
        assert_same_weights(island, newcomer)
    assert main(["verify", str(sites.folder)]) == 0


def test_a_small_object_cannot_unpack_to_a_large_one():
    with pytest.raises(ValueError, match="unpacks to more"):
        sealing.decompressed(sealing.compressed(bytes(1 << 20)), 1000)


def overwrites(self, key, body):
    self.put(key, body)
    return True


def checks_then_writes(self, key, body):
    is_free = self.get(key, 100) is None
    time.sleep(0.05)
    return is_free and overwrites(self, key, body)


def lacks_it(self, key, body):
    raise Unavailable("501 Not Implemented", denied=True)


@pytest.mark.parametrize("create", [overwrites, checks_then_writes, lacks_it])
def test_a_store_that_cannot_settle_a_race_is_refused(tmp_path, monkeypatch, create):
    store = open_store(str(tmp_path))
    assert probe(store.bucket, 1 << 16).up > 0
    monkeypatch.setattr(Bucket, "create", create)
    with pytest.raises(InputError, match="cannot create an object only if it is absent"):
        probe(store.bucket, 1 << 16)
    assert not store.bucket.sizes()


def test_one_slow_request_does_not_count_as_a_stores_round_trip(tmp_path, monkeypatch):
    put = Bucket.put
    clock = [0.0]

    def timed_put(bucket, key, body):
        clock[0] += 5.0 if key.endswith("link-1") else 0.02
        put(bucket, key, body)

    monkeypatch.setattr(Bucket, "put", timed_put)
    monkeypatch.setattr("skerry.diloco.transport.probe.time", SimpleNamespace(monotonic=lambda: clock[0]))
    assert probe(open_store(str(tmp_path)).bucket, 1 << 16).round_trip == 0.01


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"store": "s3://key:hunter2@bucket/run"}, "no password or query"),
        ({"store": "az://container/run?sig=hunter2"}, "no password or query"),
        ({"store": "https://example.invalid/run"}, "AWS_ENDPOINT_URL"),
        ({"store": "s3://bucket/run", "coordinator": "127.0.0.1:1"}, "diloco.coordinator does nothing"),
        ({"store": "s3://bucket/run", "coordinator_timeout": 1}, "diloco.coordinator_timeout does nothing"),
        ({"store": "skerry://nowhere"}, "HOST:PORT"),
    ],
)
def test_bad_settings_are_refused_without_showing_a_credential(capsys, settings, reason):
    assert main(["train", *flags({f"diloco.{key}": value for key, value in settings.items()})]) == 2
    error = capsys.readouterr().err
    assert reason in error
    assert "hunter2" not in error


@pytest.fixture
def invited(tmp_path, corpus, monkeypatch):
    """A real run's store, and a function that rewrites its invitation."""
    monkeypatch.chdir(tmp_path)
    founder = TINY | {"data.train": corpus, "diloco.store": "store", "run.steps": 1, "diloco.inner_steps": 1}
    assert main(["train", *flags(founder)]) == 0
    store = open_store("store")
    run = store.run()
    invitation = store.invitation(run)

    def rewrite(files=None, **sections):
        config = {name: own | sections.get(name, {}) for name, own in invitation.config.items()}
        changed = replace(invitation, config=config, files=invitation.files | (files or {}))
        store.write(run.keys.invitation, changed)

    return rewrite


@pytest.mark.slow
def test_an_invitation_chooses_no_path_tracker_device_or_remote_code(invited, tmp_path):
    invited(
        files={"../../escaped": "text"},
        run={"dir": "theirs"},
        model={"trust_remote_code": True},
        data={"val": str(tmp_path), "tokenizer": "/theirs"},
        optim={"lr": 0.125},
        compute={"device": "cuda:3"},
        checkpoint={"remote": "theirs", "init_from": "theirs"},
        diloco={"secret_file": "theirs", "island": "theirs"},
        log={"trackers": ["wandb"]},
        profile={"snapshot_dir": "theirs"},
    )
    config = config_to_join("store", [])
    assert config.optim.lr == 0.125
    assert config_to_join("store", [("optim.name", "adamw")]).optim.momentum is None
    assert "theirs" not in json.dumps(config.model_dump(mode="json"))
    assert (config.compute, config.log, config.checkpoint) == (Config().compute, Config().log, Config().checkpoint)
    assert not config.model.trust_remote_code
    assert config.data.val is None
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.slow
def test_a_data_path_from_the_store_counts_only_if_it_holds_the_founders_data(invited, corpus):
    Path("private.jsonl").write_text('{"text": "something that this site keeps to itself, at some length"}\n' * 9)
    for path, reason in (("private.jsonl", "holds other data here"), ("missing.jsonl", "cannot read")):
        invited(data={"train": path})
        with pytest.raises(InputError, match=f"{reason}.*Give --data.train"):
            config_to_join("store", [])
    assert config_to_join("store", [("data.train", "private.jsonl")]).data.train == "private.jsonl"
    Path("own.txt").write_text("plain text, which has no columns")
    invited(data={"text_column": "text"})
    assert config_to_join("store", [("data.train", "own.txt")]).data.text_column is None
    shutil.copy(corpus, "copy.jsonl")
    invited(data={"train": "copy.jsonl"})
    assert config_to_join("store", [("run.seed", "5")]).data.train == "copy.jsonl"


def test_a_state_that_no_islands_update_was_measured_from_is_never_trained_on(sites, monkeypatch):
    monkeypatch.setattr("skerry.diloco.log.follower.LONGEST_PAUSE", 0.01)
    store = open_store(str(sites.folder))
    record = sites.records()[1]
    other_step = replace(record.change.outer_step, lr=0.1)
    store.write(store.run().keys.record(1), replace(record, change=replace(record.change, outer_step=other_step)))
    with pytest.raises(RunError, match="record 2 expects the digest"):
        sites.train("b")
    assert main(["export", str(sites.folder), "--out", str(sites.folder.parent / "model")]) == 1


def test_an_encrypted_run_is_not_founded_again_without_its_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("SKERRY_SECRET", SECRET)
    with Sites(tmp_path) as sites:
        sites.train("a", folder=tmp_path, stop_at=4)
        shutil.rmtree(sites.folder)
        monkeypatch.delenv("SKERRY_SECRET")
        with pytest.raises(InputError, match="would now go into the store unencrypted"):
            sites.train("a", folder=tmp_path)
    assert not [path for path in sites.folder.rglob("*") if path.is_file()]
