"""From documents to chunks of ids, on every core and in flat memory."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from skerry.data.chat.marking import Chat, is_target
from skerry.data.chat.pairs import Pair
from skerry.data.chat.prompts import PromptText, stored
from skerry.data.chat.replies import Marked
from skerry.data.readers.documents import Document, Example
from skerry.data.tokens.prepared import BRANCH, NO_TARGET, Chunk

_BATCH_CHARS = 1 << 20


def _utf8_bytes(text: str | bytes) -> int:
    if isinstance(text, bytes) or text.isascii():
        return len(text)
    return len(text.encode())


def _batched(documents: Iterable[Document]) -> Iterator[list[Document]]:
    """Each batch has documents of one kind."""
    batch: list[Document] = []
    chars = 0
    for document in documents:
        if batch and (chars >= _BATCH_CHARS or type(document) is not type(batch[0])):
            yield batch
            batch = []
            chars = 0
        batch.append(document)
        # Even the shortest document costs memory.
        chars += len(document.text if isinstance(document, Example) else document) + 64
        chars += len(document.row) if isinstance(document, PromptText) else 0
    if batch:
        yield batch


def _joined(documents: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate(documents), np.cumsum([len(ids) for ids in documents], dtype=np.int64)


def _with_marks(batch: Sequence[Marked], chat: Chat) -> list[np.ndarray]:
    documents = []
    for marked, encoded in zip(batch, chat.specials.encode([marked.text for marked in batch]), strict=True):
        documents.append(np.where(is_target(encoded, marked.targets), encoded.ids, encoded.ids | np.uint32(NO_TARGET)))
    return documents


def _branched(chosen: np.ndarray, rejected: np.ndarray) -> np.ndarray:
    """Each branch has its own copy of the token from which its first target is predicted."""
    targets = [np.flatnonzero(own < NO_TARGET) for own in (chosen, rejected)]
    most = min(own[0] for own in targets) - 1
    shared = int(np.append(chosen[:most] != rejected[:most], True).argmax())
    branches = [ids[shared : own[-1] + 1].copy() for ids, own in zip((chosen, rejected), targets, strict=True)]
    for branch in branches:
        branch[0] |= BRANCH
    return np.concatenate([chosen[:shared], *branches])


def _pairs(batch: Sequence[Pair], chat: Chat) -> Chunk:
    chosen, rejected = (_with_marks(side, chat) for side in zip(*batch, strict=True))
    return Chunk(*_joined(list(map(_branched, chosen, rejected))), conversations=len(batch), pairs=len(batch))


def _prompts(batch: Sequence[PromptText], chat: Chat) -> Chunk:
    texts = chat.specials.encode([prompt.text for prompt in batch])
    documents = [stored(text.ids, prompt.row) for text, prompt in zip(texts, batch, strict=True)]
    return Chunk(*_joined(documents), conversations=len(batch), prompts=len(batch))


def _with_specials(texts: Sequence[str], chat: Chat) -> tuple[np.ndarray, np.ndarray]:
    """A text that has its BOS or its EOS already gets no second one."""
    tokenizer = chat.tokenizer
    documents = []
    for text, encoded in zip(texts, chat.specials.encode(texts), strict=True):
        ids = encoded.ids.tolist()
        if tokenizer.bos_id is not None and ids[:1] != [tokenizer.bos_id]:
            ids.insert(0, tokenizer.bos_id)
        if not text.rstrip().endswith(tokenizer.settings["eos_token"]):
            ids.append(tokenizer.eos_id)
        documents.append(np.array(ids, np.uint32))
    return _joined(documents)


def encoded(documents: Iterable[Document], chat: Chat, keeps_specials: bool) -> Iterator[Chunk]:
    """The tokenizer spreads each batch over the cores. Two at a time keep them busy while Python reads."""

    def encode(batch: list) -> Chunk:
        if isinstance(batch[0], Pair):
            return _pairs(batch, chat)
        if isinstance(batch[0], PromptText):
            return _prompts(batch, chat)
        if isinstance(batch[0], Marked):
            return Chunk(*_joined(_with_marks(batch, chat)), conversations=len(batch))
        ids, ends = _with_specials(batch, chat) if keeps_specials else chat.tokenizer.encode_documents(batch)
        return Chunk(ids, ends, text_bytes=sum(map(_utf8_bytes, batch)))

    pending: deque[Future[Chunk]] = deque()
    with ThreadPoolExecutor(2) as pool:
        for batch in _batched(documents):
            pending.append(pool.submit(encode, batch))
            if len(pending) > 2:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
