"""Tokenizers: `bytes`, and Hugging Face's, loaded without importing transformers where the files allow."""

import array
import functools
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from skerry.errors import InputError
from skerry.hashing import digest

_SIDE_FILES = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
_BYTES_EOS = "<|endoftext|>"


class Tokenizer(ABC):
    """Text to ids and back. A special token's spelling inside a text is ordinary text."""

    vocab_size: int
    eos_id: int
    bos_id: int | None
    fingerprint: str

    @abstractmethod
    def encode_documents(self, texts: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        """The texts' ids end to end, each between its BOS (if any) and EOS, and where each one ends."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of some ids, without special tokens."""

    @abstractmethod
    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write files that both `load_tokenizer` and transformers load."""

    def encode(self, text: str) -> list[int]:
        """The ids of a text, with no BOS or EOS."""
        return self.encode_documents([text])[0][int(self.bos_id is not None) : -1].tolist()


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document."""

    vocab_size, eos_id, bos_id, fingerprint = 257, 256, None, "bytes"

    def encode_documents(self, texts: Sequence[str | bytes]) -> tuple[np.ndarray, np.ndarray]:
        raw = [text.encode() if isinstance(text, str) else text for text in texts]
        ids = np.frombuffer(b"\0".join([*raw, b""]), np.uint8).astype(np.uint16)
        ends = np.cumsum([len(text) + 1 for text in raw], dtype=np.int64)
        ids[ends - 1] = self.eos_id
        return ids, ends

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(int(i) for i in ids if i < 256).decode(errors="replace")

    def save(self, folder: str | os.PathLike[str]) -> None:
        import tokenizers

        # A byte-level BPE with no merges. Its alphabet moves the unprintable bytes up past U+00FF.
        moved = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
        vocab = {chr(256 + moved.index(byte) if byte in moved else byte): byte for byte in range(256)}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens([_BYTES_EOS])
        _write(Path(folder), backend, {"eos_token": _BYTES_EOS, "skerry_tokenizer": "bytes"})


class HubTokenizer(Tokenizer):
    """A `tokenizers` tokenizer, with truncation, padding and dropout off."""

    def __init__(self, backend: Any, eos_id: int, settings: dict[str, Any]) -> None:
        backend.no_truncation()
        backend.no_padding()
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        self._backend, self.eos_id = backend, eos_id
        self.bos_id = _added_bos(backend, settings)
        added = backend.get_added_tokens_decoder()
        self.vocab_size = max(backend.get_vocab_size(), max(added, default=0) + 1)
        if backend.id_to_token(self.vocab_size - 1) is None or backend.id_to_token(self.vocab_size):
            self.vocab_size = max(backend.get_vocab().values()) + 1  # The ids have gaps.
        self._settings = {
            key: _spelling(value)
            for key, value in settings.items()
            if key in ("bos_token", "unk_token", "pad_token", "chat_template") and value
        } | {"eos_token": backend.id_to_token(eos_id), "add_bos_token": self.bos_id is not None}
        self.fingerprint = digest(backend.to_str(), eos_id, self.bos_id)
        backend.encode_special_tokens = True
        # That switch is not enough for a model that has the spelling in its own vocabulary, as T5's does.
        special = {eos_id, *(i for i, token in added.items() if token.special)}
        self._spellings = {i: text for i in special if len(text := backend.id_to_token(i)) > 1}
        self._is_special = np.zeros(self.vocab_size, bool)
        self._is_special[list(self._spellings)] = True

    def encode_documents(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        ids, ends = self._join(encoding.ids for encoding in encodings)
        if np.count_nonzero(self._is_special[ids]) > len(texts) * (1 + (self.bos_id in self._spellings)):
            return self._join(self._as_text(text, e.ids) for text, e in zip(texts, encodings, strict=True))
        return ids, ends

    def _join(self, documents: Iterable[list[int]]) -> tuple[np.ndarray, np.ndarray]:
        ids, ends = array.array("I"), []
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
        return [i for e in self._backend.encode_batch_fast(parts, add_special_tokens=False) for i in e.ids]

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode([int(i) for i in ids], skip_special_tokens=True)

    def save(self, folder: str | os.PathLike[str]) -> None:
        _write(Path(folder), self._backend, self._settings)


def _write(folder: Path, backend: Any, settings: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")


def _spelling(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _added_bos(backend: Any, settings: dict[str, Any]) -> int | None:
    probe = backend.encode("a", add_special_tokens=True)
    if len(probe.ids) > 1 and probe.special_tokens_mask[0]:
        return int(probe.ids[0])
    spelled = _spelling(settings.get("bos_token"))
    return backend.token_to_id(spelled) if spelled and settings.get("add_bos_token") else None


def _hub_folder(name: str, revision: str | None) -> Path:
    """A Hub repository's tokenizer files. A copy in the local cache costs no request."""
    import huggingface_hub as hub

    cached = hub.try_to_load_from_cache(name, "tokenizer.json", revision=revision)
    if isinstance(cached, str) and (Path(cached).parent / "tokenizer_config.json").exists():
        return Path(cached).parent
    folder = None
    for file in ("tokenizer.json", *_SIDE_FILES):
        try:
            folder = Path(hub.hf_hub_download(name, file, revision=revision)).parent
        except hub.errors.EntryNotFoundError as error:
            if folder is None and isinstance(error, hub.errors.LocalEntryNotFoundError):
                raise
    if folder is None:
        raise FileNotFoundError("the repository has no tokenizer")
    return folder


def _load(name: str, revision: str | None) -> Tokenizer:
    import tokenizers

    path = Path(name).expanduser()
    if not path.exists() and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise FileNotFoundError("there is no such folder")
    folder = path.parent if path.is_file() else path if path.is_dir() else _hub_folder(name, revision)
    settings: dict[str, Any] = {}
    for file in reversed(_SIDE_FILES):
        if (folder / file).exists():
            settings |= {k: v for k, v in json.loads((folder / file).read_bytes()).items() if v is not None}
    if settings.get("skerry_tokenizer") == "bytes":
        return ByteTokenizer()
    main = path if path.is_file() else folder / "tokenizer.json"
    if main.exists():
        backend = tokenizers.Tokenizer.from_str(main.read_text(encoding="utf-8-sig"))
        for _, token in sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda t: int(t[0])):
            if backend.token_to_id(token["content"]) is None:
                backend.add_tokens([tokenizers.AddedToken(**token)])
        spelled = _spelling(settings.get("eos_token"))
        eos_id = backend.token_to_id(spelled) if spelled else settings.get("eos_token_id")
        if isinstance(eos_id, int) and backend.id_to_token(eos_id) is not None:
            return HubTokenizer(backend, eos_id, settings)
    elif not any(folder.glob("*.model")) and not any(folder.glob("vocab*")) and path.exists():
        raise FileNotFoundError("it holds no tokenizer.json")

    from transformers import AutoTokenizer

    loaded: Any = AutoTokenizer.from_pretrained(folder if path.exists() else name, trust_remote_code=False)
    eos_id = loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id
    if eos_id is None:
        raise ValueError('nothing ends a document: name an "eos_token" in its tokenizer_config.json')
    return HubTokenizer(loaded.backend_tokenizer, eos_id, loaded.special_tokens_map)


@functools.lru_cache(maxsize=4)
def _load_once(name: str, revision: str | None, stamp: tuple[object, ...]) -> Tokenizer:
    try:
        return _load(name, revision)
    except Exception as error:  # `tokenizers` raises bare Exceptions, and the Hub client many kinds.
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        raise InputError(
            f"cannot load the tokenizer {name!r}: {reason}. "
            "Set data.tokenizer to a Hub id, a folder with tokenizer.json, or bytes."
        ) from None


def load_tokenizer(name: str | os.PathLike[str], revision: str | None = None) -> Tokenizer:
    """`bytes`, a folder, a tokenizer.json or a Hub id."""
    if name == "bytes":
        return ByteTokenizer()
    path = Path(name).expanduser()
    files = sorted((path if path.is_dir() else path.parent).glob("*token*.json")) if path.exists() else []
    return _load_once(os.fspath(name), revision, tuple(hash(file.read_bytes()) for file in files))
