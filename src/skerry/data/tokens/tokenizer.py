"""Tokenizers: `bytes`, and Hugging Face's, loaded without importing transformers where the files allow."""

import array
import copy
import functools
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from skerry.data.tokens import tokenizer_files as files
from skerry.data.tokens.tokenizer_files import Templates, TokenizerSettings, spelling
from skerry.errors import InputError, RunError, first_line
from skerry.hashing import digest
from skerry.models.hub import HUB_ID, HfConfig

_BYTES_EOS = "<|endoftext|>"


class Tokenizer(ABC):
    """Text to ids and back. A special token's spelling inside a text is ordinary text."""

    vocab_size: int
    eos_id: int
    bos_id: int | None
    fingerprint: str
    """Of how it encodes text. Its templates are no part of it."""
    special_ids: dict[str, int]
    """By spelling."""
    settings: HfConfig
    """Its `tokenizer_config.json`, without the templates."""
    templates: Templates
    backend: Any
    """The same tokenizer as a `tokenizers.Tokenizer`."""

    @abstractmethod
    def encode_documents(self, texts: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        """The texts' ids end to end, each between its BOS (if any) and EOS, and where each one ends."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of some ids, without special tokens."""

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write files that both `load_tokenizer` and transformers load."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer.json").write_text(self.backend.to_str(), encoding="utf-8")
        settings = files.with_templates({"tokenizer_class": "PreTrainedTokenizerFast"} | self.settings, self.templates)
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")

    def prompt(self, text: str) -> list[int]:
        """With nothing to go on, a model begins a document, as it does after the end of one."""
        start = [] if self.bos_id is None else [self.bos_id]
        return start + self.encode(text) or [self.eos_id]

    def decode_after(self, before: list[int], ids: list[int]) -> str:
        """Decoded alone, `ids` could lose the space that they begin with."""
        return self.decode(before + ids)[len(self.decode(before)) :]

    def with_templates(self, templates: Templates) -> Self:
        changed = copy.copy(self)
        changed.templates = templates
        return changed

    @property
    def used_size(self) -> int:
        """`vocab_size`, without the special tokens at its end that neither a document nor a template has."""
        written = "".join(self.templates.values())
        spare = {token_id for spelled, token_id in self.special_ids.items() if spelled not in written}
        spare -= {self.bos_id, self.eos_id}
        size = self.vocab_size
        while size - 1 in spare:
            size -= 1
        return size

    def extends(self, other: "Tokenizer") -> bool:
        """Whether each of the other's tokens has the same id here."""
        return bool(other.backend.get_vocab().items() <= self.backend.get_vocab().items())

    def encode(self, text: str) -> list[int]:
        """The ids of a text, with no BOS or EOS."""
        ids, _ = self.encode_documents([text])
        start = 0 if self.bos_id is None else 1
        return ids[start:-1].tolist()


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document."""

    vocab_size = 257
    eos_id = 256
    bos_id = None
    fingerprint = "bytes"

    def __init__(self) -> None:
        self.special_ids = {_BYTES_EOS: self.eos_id}
        self.settings = {"eos_token": _BYTES_EOS, "skerry_tokenizer": "bytes"}
        self.templates = {}

    def encode_documents(self, texts: Sequence[str | bytes]) -> tuple[np.ndarray, np.ndarray]:
        raw = [text.encode() if isinstance(text, str) else text for text in texts]
        joined = b"\0".join([*raw, b""])  # A byte after each text keeps a place for its EOS.
        ids = np.frombuffer(joined, np.uint8).astype(np.uint16)
        ends = np.cumsum([len(text) + 1 for text in raw], dtype=np.int64)
        ids[ends - 1] = self.eos_id
        return ids, ends

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(int(i) for i in ids if i < 256).decode(errors="replace")

    @functools.cached_property
    def backend(self) -> Any:
        import tokenizers

        # A byte-level BPE with no merges. Its alphabet moves the unprintable bytes up past U+00FF.
        moved = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
        vocab = {chr(256 + moved.index(byte) if byte in moved else byte): byte for byte in range(256)}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens([_BYTES_EOS])
        return backend


class HubTokenizer(Tokenizer):
    """A `tokenizers` tokenizer, with truncation, padding and dropout off."""

    def __init__(self, backend: Any, eos_id: int, settings: TokenizerSettings, folder: Path) -> None:
        """`folder` is the one that it is loaded from."""
        backend.no_truncation()
        backend.no_padding()
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        self.backend = backend
        self.eos_id = eos_id
        self.bos_id = _added_bos(backend, settings)
        self.vocab_size = _vocab_size(backend)
        self.fingerprint = digest(backend.to_str(), eos_id, self.bos_id)

        named = {
            key: spelling(value) for key, value in settings.items() if key in ("bos_token", "unk_token", "pad_token")
        }
        self.settings = named | files.settings_to_keep(folder)
        self.settings["eos_token"] = backend.id_to_token(eos_id)
        self.settings["add_bos_token"] = self.bos_id is not None
        self.templates = files.read_templates(folder)
        # llama.cpp and others convert a model from its SentencePiece file, so that stays with the tokenizer.
        self._sentencepiece = {path.name: path.read_bytes() for path in folder.glob("*.model") if path.is_file()}

        added = backend.get_added_tokens_decoder()
        special = sorted({eos_id, *(token_id for token_id, token in added.items() if token.special)})
        self.special_ids = {backend.id_to_token(token_id): token_id for token_id in special}
        backend.encode_special_tokens = True
        # That switch is not enough for a model that has the spelling in its own vocabulary, as T5's does.
        # Such a spelling is cut in two, which one character cannot be.
        self._spellings = {token_id: spelled for spelled, token_id in self.special_ids.items() if len(spelled) > 1}
        self._is_special = np.zeros(self.vocab_size, bool)
        self._is_special[list(self._spellings)] = True

    def encode_documents(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        ids, ends = self._join(encoding.ids for encoding in encodings)
        specials_added = 2 if self.bos_id in self._spellings else 1
        if np.count_nonzero(self._is_special[ids]) > len(texts) * specials_added:  # Some text spells one.
            pairs = zip(texts, encodings, strict=True)
            return self._join(self._as_text(text, encoding.ids) for text, encoding in pairs)
        return ids, ends

    def _join(self, documents: Iterable[list[int]]) -> tuple[np.ndarray, np.ndarray]:
        ids = array.array("I")
        ends = []
        for document in documents:
            if self.bos_id is not None:
                ids.append(self.bos_id)
            ids.fromlist(document)
            ids.append(self.eos_id)
            ends.append(len(ids))
        return np.frombuffer(ids, np.uint32), np.array(ends, np.int64)

    def _as_text(self, text: str, ids: list[int]) -> list[int]:
        """The ids of a text, cut inside each spelling that came out as its special token."""
        spelled = [re.escape(self._spellings[i]) for i in sorted(self._spellings.keys() & ids)]
        cuts = [match.start() + 1 for match in re.finditer("|".join(spelled), text)] if spelled else []
        if not cuts:
            return ids
        parts = [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        encodings = self.backend.encode_batch_fast(parts, add_special_tokens=False)
        return [token_id for encoding in encodings for token_id in encoding.ids]

    def decode(self, ids: Iterable[int]) -> str:
        return self.backend.decode([int(i) for i in ids], skip_special_tokens=True)

    def save(self, folder: str | os.PathLike[str]) -> None:
        super().save(folder)
        for name, content in self._sentencepiece.items():
            Path(folder, re.sub(r"[^\w.-]", "_", name)).write_bytes(content)


def _vocab_size(backend: Any) -> int:
    """One more than the largest id. Listing a whole vocabulary is slow, so that is the last resort."""
    largest_added = max(backend.get_added_tokens_decoder(), default=0)
    size = max(backend.get_vocab_size(), largest_added + 1)
    has_gaps = backend.id_to_token(size - 1) is None or backend.id_to_token(size)
    if has_gaps:
        return max(backend.get_vocab().values()) + 1
    return size


def _added_bos(backend: Any, settings: TokenizerSettings) -> int | None:
    """The id that the tokenizer puts before a text, by its own template or by its settings."""
    probe = backend.encode("a", add_special_tokens=True)
    if len(probe.ids) > 1 and probe.special_tokens_mask[0]:
        return int(probe.ids[0])
    spelled = spelling(settings.get("bos_token"))
    return backend.token_to_id(spelled) if spelled and settings.get("add_bos_token") else None


def _from_json(file: Path, settings: TokenizerSettings) -> HubTokenizer | None:
    """From a tokenizer.json. None if the settings do not say which token ends a document."""
    import tokenizers

    backend = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
    added = settings.get("added_tokens_decoder", {})
    for token_id in sorted(added, key=int):
        token = added[token_id]
        if backend.token_to_id(token["content"]) is None:
            backend.add_tokens([tokenizers.AddedToken(**token)])
    spelled = spelling(settings.get("eos_token"))
    eos_id = backend.token_to_id(spelled) if spelled else settings.get("eos_token_id")
    if isinstance(eos_id, int) and backend.id_to_token(eos_id) is not None:
        return HubTokenizer(backend, eos_id, settings, file.parent)
    return None


def _converted(folder: Path, name: str, revision: str | None) -> Any:
    """transformers converts the older formats, and knows each family's default tokens."""
    import transformers

    pieces = sorted(folder.glob("*.model"))
    if pieces and not any(folder.glob("*config.json")):
        return _from_sentencepiece(pieces[0])
    return transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)


def _from_sentencepiece(file: Path) -> Any:
    """For a file that comes with no settings, as Llama 2's own does."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import SpmConverter

    proto = ModelProto.FromString(file.read_bytes())
    trained = proto.trainer_spec
    scored = [(own.piece, own.score) for own in proto.pieces]
    by_piece = {own.piece: token_id for token_id, own in enumerate(proto.pieces)}
    backend = SpmConverter.build_tokenizer_from_spm_proto(
        proto, by_piece if trained.model_type == trained.BPE else scored
    )
    ids = {"bos_token": trained.bos_id, "eos_token": trained.eos_id, "unk_token": trained.unk_id}
    named = {key: proto.pieces[token_id].piece for key, token_id in ids.items() if token_id >= 0}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **named)


def _load(name: str, revision: str | None) -> Tokenizer:
    path = Path(name).expanduser()
    if not path.exists() and not HUB_ID.fullmatch(name):
        raise FileNotFoundError("there is no such folder")
    folder = path.parent if path.is_file() else path
    if not path.exists():
        folder = files.hub_folder(name, revision)
    main = path if path.is_file() and path.suffix != ".model" else folder / "tokenizer.json"

    settings = files.read_settings(folder)
    if settings.get("skerry_tokenizer") == "bytes":
        return ByteTokenizer().with_templates(files.read_templates(folder))
    if main.exists():
        if tokenizer := _from_json(main, settings):
            return tokenizer
    elif not any(folder.glob("*.model")) and not any(folder.glob("vocab*")) and path.exists():
        raise FileNotFoundError("it holds no tokenizer.json")

    loaded = _converted(folder, str(folder) if path.exists() else name, revision)
    eos_id = loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id
    if eos_id is None:
        raise ValueError('nothing ends a document: name an "eos_token" in its tokenizer_config.json')
    return HubTokenizer(loaded.backend_tokenizer, eos_id, loaded.special_tokens_map, folder)


@functools.lru_cache(maxsize=4)
def _load_once(name: str, revision: str | None, stamp: tuple[object, ...]) -> Tokenizer:
    """`stamp` only keys the cache, so that files that have changed are loaded again."""
    try:
        return _load(name, revision)
    except RunError:
        raise
    except Exception as error:  # `tokenizers` raises bare Exceptions, and the Hub client many kinds.
        raise InputError(
            f"cannot load the tokenizer {name!r}: {first_line(error)}. "
            "Set data.tokenizer to a Hub id, a folder with tokenizer.json, or bytes."
        ) from None


def load_tokenizer(name: str | os.PathLike[str], revision: str | None = None) -> Tokenizer:
    """`bytes`, a folder, a tokenizer.json, a SentencePiece file or a Hub id."""
    if name == "bytes":
        return ByteTokenizer()
    path = Path(name).expanduser()
    own = []
    if path.exists():
        folder = path if path.is_dir() else path.parent
        own = [*sorted(folder.glob("*token*.json")), *sorted(folder.glob("chat_template.*"))]
    stamp = tuple(hash(file.read_bytes()) for file in own)
    return _load_once(os.fspath(name), revision, stamp)
