"""Every way of saving the same documents gives the same tokens."""

import bz2
import csv
import gzip
import io
import json
import lzma
import struct
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from skerry import InputError
from skerry.cli import main
from skerry.data.readers import json_rows
from skerry.data.sampling.corpus import Corpus
from skerry.data.sources.inputs import Inputs
from skerry.data.tokens.tokenizer import load_tokenizer
from tests.data.stores import config_of, stream_of, tokens_of

TEXTS = ["Call me Ishmael.", 'She said "déjà vu", twice; then left.', "two\nlines … €5", "42 tab\there"]
PACKERS = {"": bytes, ".gz": gzip.compress, ".BZ2": bz2.compress, ".xz": lzma.compress, ".zst": zstandard.compress}


def as_csv(texts, delimiter=",", header=("id", "text"), **options):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n", **options).writerows(
        [header, *(row[-len(header) :] for row in enumerate(texts))]
    )
    return out.getvalue()


def as_jsonl(texts, key="text"):
    return "".join(
        json.dumps({"id": [n, "x", None][n % 3], key: t}, ensure_ascii=False) + "\n" for n, t in enumerate(texts)
    )


def as_table(texts, write):
    sink = io.BytesIO()
    write(pyarrow.table({"id": range(len(texts)), "Text": texts}), sink)
    return sink.getvalue()


def arrow_stream(table, sink):
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


WRITERS = {
    "a.jsonl": lambda texts: as_jsonl(texts).encode(),
    "b.json": lambda texts: json.dumps([{"text": text} for text in texts], indent=1).encode(),
    "c.json": lambda texts: json.dumps(texts).encode(),
    "d.csv": lambda texts: as_csv(texts).encode(),
    "e.tsv": lambda texts: as_csv(texts, "\t").encode(),
    "f.parquet": lambda texts: as_table(texts, pyarrow.parquet.write_table),
    "g.arrow": lambda texts: as_table(texts, arrow_stream),
    "h.feather": lambda texts: as_table(texts, pyarrow.feather.write_feather),
}
_LETTERS = st.characters(exclude_categories=["Cs"], exclude_characters="\r\0")


@pytest.mark.slow
@given(
    st.lists(st.text(_LETTERS, min_size=1).filter(str.strip), min_size=1, max_size=6), st.sampled_from(list(PACKERS))
)
def test_every_format_gives_the_same_store(texts, packing):
    with tempfile.TemporaryDirectory() as folder:
        for name, write in WRITERS.items():
            (path := Path(folder) / (name + packing)).write_bytes(PACKERS[packing](write(texts)))
            assert stream_of({"data.train": path}) == tokens_of(texts), name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.JSONL", "\n" + as_jsonl(TEXTS, "TEXT").replace("}\n", "}\n \n").rstrip()),
        ("a.json", json.dumps([{"text": text} for text in TEXTS], indent=2, ensure_ascii=False)),
        ("a.CSV", "My export\n\n" + as_csv(TEXTS, ";", ("Id", " Text ")) + ";\n\n"),
        ("a.csv", "sep=|\n" + as_csv(TEXTS, "|", quoting=csv.QUOTE_ALL).rstrip()),
        ("a.csv", as_csv(TEXTS, header=("text",))),
        ("a.csv", as_csv(TEXTS, "\t")),
        ("a.csv", as_csv(TEXTS, "|").replace("|", "| ")),
    ],
    ids=["jsonl", "json", "titled", "quoted", "one-column", "tabs", "spaced"],
)
def test_files_as_people_save_them(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    given = {"data.encoding": encoding} if encoding == "cp1252" else {}
    assert stream_of({"data.train": tmp_path / name} | given) == tokens_of(TEXTS)


OLD_ENCODINGS = {
    "cp1251": "Корабль вышел из гавани на рассвете, и чайки летели следом.",
    "shift_jis": "船は夜明けに港を出て、かもめが後を追った。",
    "gbk": "船在黎明时分离开港口。海鸥跟在后面。",
    "cp1250": "Loď vyplula z přístavu za úsvitu a rackové letěli za ní.",
    "cp1252": "Müller sails at dawn.",
}


@pytest.mark.parametrize("ascii_before", [0, 300_000])
@pytest.mark.parametrize("encoding", OLD_ENCODINGS)
def test_an_old_encoding_is_named_with_its_place_and_read_when_it_is_given(encoding, ascii_before, tmp_path):
    text = "sea\n" * (ascii_before // 4) + OLD_ENCODINGS[encoding]
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    with pytest.raises(InputError, match=f"a.txt: line {ascii_before // 4 + 1} is not UTF-8 .*may be.*data.encoding"):
        stream_of({"data.train": tmp_path / "a.txt"})
    assert stream_of({"data.train": tmp_path / "a.txt", "data.encoding": encoding}) == tokens_of([text])


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl.gz", "a.json"])
@pytest.mark.parametrize("before", [1, 5000])
def test_a_file_of_two_encodings_is_refused_at_the_place(name, before, tmp_path):
    texts = [OLD_ENCODINGS["cp1251"]] * (before + 50)
    forms = {".csv": as_csv(texts), ".gz": as_jsonl(texts), ".json": json.dumps(texts, indent=0, ensure_ascii=False)}
    lines = forms.get(Path(name).suffix, "\n".join(texts)).splitlines(keepends=True)
    raw = "".join(lines[:before]).encode() + "".join(lines[before:]).encode("cp1251")
    (tmp_path / name).write_bytes(gzip.compress(raw) if name.endswith(".gz") else raw)
    with pytest.raises(InputError, match=f"line {before + 1} is not UTF-8 text"):
        stream_of({"data.train": tmp_path / name})


_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | st.integers() | st.text(max_size=200),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
)


@given(st.lists(_VALUES), st.sampled_from([None, 1]), st.integers(1, 90))
def test_an_array_is_read_alike_wherever_its_text_is_cut(rows, indent, chars):
    with patch.object(json_rows, "_READ_CHARS", chars):
        assert list(json_rows.rows_in(io.StringIO(json.dumps(rows, indent=indent)), 1 << 20)) == rows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "a\tb", "x": NaN}\n{"text": "c\\ud83d", "x": 1%s}' % ("0" * 30)),
        ("a.json", '[{"text": "a\\tb"}, {"text": "c\\ud83d"}]'),
        ("a.json", '[{"text": "a\\tb"}, {"text": NaN}, {"text": "c\\ud83d"},]'),
        ("a.json", '{\n"text": "a\tb"\n}\n{\n"text": "c\\udc00"}'),
    ],
)
def test_json_as_python_writes_it(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    assert stream_of({"data.train": tmp_path / name}) == tokens_of(["a\tb", "c\ufffd"])


def test_a_nul_in_a_table_is_text_and_a_binary_file_is_not(tmp_path):
    (tmp_path / "a.csv").write_text(as_csv(texts := ["a\0", *["The ferry left."] * 50]))
    assert stream_of({"data.train": tmp_path / "a.csv"}) == tokens_of(texts)
    (tmp_path / "a.txt").write_bytes(bytes(range(256)) * 4)
    with pytest.raises(InputError, match="is not UTF-8 text"):
        stream_of({"data.train": tmp_path / "a.txt"})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a", "x": [%s[]]}' % ("[]," * 2000), "line 1: it has over 1,000 values"),
        ("a.json", '[{"text": "a"}, {"x": [%s[]]}]' % ("[]," * 2000), "row 2: it is too large"),
        ("a.json", "[" * 10**5, "row 1: it is too large"),
        ("a.json", '[{"text": "a"}, {"text": "b}]', "row 2: it is not valid JSON"),
        ("store.json", "[" * 10**5, "is damaged"),
    ],
    ids=["wide line", "wide item", "deep", "cut", "deep manifest"],
)
def test_json_past_a_limit_is_refused(name, content, message, tmp_path, monkeypatch):
    monkeypatch.setattr("skerry.data.readers.json_rows.MOST_VALUES", 1000)
    monkeypatch.setattr("skerry.data.readers.documents.MOST_VALUES", 1000)
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        stream_of({"data.train": tmp_path / name, "data.tokenizer": "bytes"})


@pytest.mark.parametrize(("eos_id", "warns"), [(128001, True), (128000, False)])
def test_an_end_token_that_never_occurs_is_warned_of(eos_id, warns, tmp_path, caplog):
    np.save(tmp_path / "a.npy", np.array([128000, 5, 6] * 9))
    config = config_of({"data.train": tmp_path / "a.npy", "data.eos_id": eos_id, "data.seq_len": 8})
    Corpus(config, Inputs(config), 128256, {})
    assert ("does not occur" in caplog.text) == warns


@pytest.mark.parametrize("kind", ["jsonl", "csv", "txt"])
def test_an_empty_file_adds_nothing_even_when_it_comes_first(tmp_path, kind):
    (tmp_path / f"a.{kind}").touch()
    assert stream_of({"data.train": tmp_path}) == []
    (tmp_path / f"b.{kind}").write_text({"jsonl": '{"text": "sea"}', "csv": "text\nsea", "txt": "sea"}[kind])
    assert stream_of({"data.train": tmp_path}) == tokens_of(["sea"])


def test_plain_text_by_file_paragraph_and_line(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("\ufeff\r\none\r\ntwo\r\n\r\n\r\nthree\r\n".encode())
    units = {"file": ["one\ntwo\n\n\nthree"], "paragraph": ["one\ntwo", "three"], "line": ["one", "two", "three"]}
    for unit, texts in units.items():
        assert stream_of({"data.train": path, "data.text_unit": unit}) == tokens_of(texts)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n{"text": "c"}\n', "a.jsonl, line 2: it is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": ["b"]}\n{"text": "c"}\n', "line 2: text holds a list"),
        ("a.csv", "id,text\n1,a\n2,b,b\n3,c\n", "a.csv, line 3: it has 3 columns"),
        ("a.jsonl", as_jsonl(["a", "b" * 101, "c"]), "line 2: a document is over the limit of 100"),
    ],
)
def test_a_broken_row_is_named_or_skipped(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    settings = {"data.train": tmp_path / name, "data.max_document_chars": 100}
    with pytest.raises(InputError, match=message):
        stream_of(settings)
    assert stream_of(settings | {"data.skip_broken": True}) == tokens_of(["a", "c"])


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "c.json"])
def test_a_missing_column_lists_those_present(tmp_path, name):
    (tmp_path / name).write_bytes(WRITERS[name](TEXTS))
    with pytest.raises(InputError, match=r"no column 'body'.*'[tT]ext'"):
        stream_of({"data.train": tmp_path / name, "data.text_column": "body"})


@pytest.mark.parametrize("packing", [packing for packing in PACKERS if packing])
def test_a_cut_archive_is_not_taken_for_a_short_one(tmp_path, documents, packing):
    (path := tmp_path / f"a.jsonl{packing}").write_bytes(PACKERS[packing](as_jsonl(documents).encode())[:-20])
    with pytest.raises(InputError, match="cut short"):
        stream_of({"data.train": path, "data.skip_broken": True})


def test_empty_text_is_counted_and_special_spellings_stay_text(tmp_path, tokenizer_dir, capsys):
    (tmp_path / "a.jsonl").write_text(as_jsonl(["a </s> b<s>", None, "", "<added>"]))
    assert (
        main(["prepare", str(tmp_path / "a.jsonl"), "--tokenizer", str(tokenizer_dir), "--out", str(tmp_path / "out")])
        == 0
    )
    assert "skipped 2 empty" in capsys.readouterr().out
    ids, tokenizer = stream_of({"data.train": tmp_path / "out"}), load_tokenizer(tokenizer_dir)
    assert (ids.count(0), ids.count(1), ids[-2]) == (2, 2, tokenizer.vocab_size - 1)
    assert tokenizer.decode(ids[: ids.index(1)]) == "a </s> b<s>"


def packed_bits(ids, width):
    bits = "".join(format(id, f"0{width}b") for id in ids)
    return int(bits + "0" * (-len(bits) % 8), 2).to_bytes(-(-len(bits) // 8))


@given(st.integers(8, 24), st.data())
def test_zerobands_files_read_at_any_width(width, data):
    ids = data.draw(st.lists(st.integers(0, 2**width - 1), min_size=2, max_size=40))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "a.bin").write_bytes(packed_bits(ids, width))
        assert (
            stream_of({"data.train": path, "data.format": "zeroband", "data.token_bits": width, "data.eos_id": 2})
            == ids
        )


def test_other_tools_token_files(tmp_path):
    ids, large = [5, 300, 2, 65535, 9, 2], [5, 128001, 2, 70000, 9, 2]
    np.array(ids, "<u2").tofile(tmp_path / "nano.bin")
    (tmp_path / "llmc.bin").write_bytes(
        struct.pack("<3I", 20240801, 7, 6).ljust(1024, b"\0") + np.array(large, "<u4").tobytes()
    )
    np.save(tmp_path / "a.npy", np.array(large).reshape(2, 3))
    np.array(large, "<i4").tofile(tmp_path / "mega.bin")
    (tmp_path / "mega.idx").write_bytes(struct.pack("<9sQBQQ2i2q3q", b"MMIDIDX\0\0", 1, 4, 2, 3, 3, 3, 0, 12, 0, 1, 2))
    assert stream_of({"data.train": tmp_path / "nano.bin", "data.format": "nanogpt", "data.eos_id": 2}) == ids
    for name in ("llmc.bin", "a.npy", "mega.bin", "mega"):
        assert stream_of({"data.train": tmp_path / name, "data.eos_id": 2}) == large
    for settings in ({}, {"data.token_bits": 16}):
        with pytest.raises(InputError, match="in which byte order"):
            stream_of({"data.train": tmp_path / "nano.bin", "data.eos_id": 2} | settings)
    with pytest.raises(InputError, match="id 128001, but the model's vocabulary is 1000"):
        stream_of({"data.train": tmp_path / "a.npy", "data.eos_id": 2}, vocab_size=1000)


def test_mnist_images_are_rows_of_pixels(tmp_path, monkeypatch):
    (tmp_path / "mnist").mkdir()
    for name, pixels in (("train", range(8)), ("t10k", range(8, 16))):
        (tmp_path / f"mnist/{name}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">4I8B", 0x803, 2, 2, 2, *pixels))
        )
    monkeypatch.chdir(tmp_path)
    assert stream_of({"data.train": "mnist"}) == [0, 1, 2, 3, 256, 4, 5, 6, 7, 256]
