"""Text in which special tokens count as such, but for the spellings that have been escaped.

A spelling is escaped by putting a noncharacter in the place of its first character, which keeps the text's length.
To encode, the two forms trade places, and a copy of the tokenizer knows its special tokens only by the escaped one.
So a text is tokenised in one piece, exactly as transformers would, and yet a user's "</s>" stays text.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from skerry.data.tokens.tokenizer import Tokenizer

_NONCHARACTERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]


class Encoded(NamedTuple):
    ids: np.ndarray
    offsets: np.ndarray
    """[tokens, 2]: each token's first character, and the one after its last."""


def any_of(spellings: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))


class Specials:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        spellings = tokenizer.special_ids
        firsts = sorted({spelled[0] for spelled in spellings})
        stand_in = {first: _NONCHARACTERS[number % len(_NONCHARACTERS)] for number, first in enumerate(firsts)}
        self._escaped = {spelled: stand_in[spelled[0]] + spelled[1:] for spelled in spellings}
        self._other_form = self._escaped | {escaped: spelled for spelled, escaped in self._escaped.items()}
        self._either_form = re.compile(any_of(self._other_form))
        self.pattern = re.compile(any_of(spellings))

    def escaped(self, text: str) -> str:
        return self.pattern.sub(lambda match: self._escaped[match[0]], text)

    @cached_property
    def _backend(self) -> tuple[Any, np.ndarray]:
        """The copy, and the true id for each of its ids."""
        import tokenizers

        backend: Any = tokenizers.Tokenizer.from_str(self._tokenizer.backend.to_str())
        backend.encode_special_tokens = True
        backend.post_processor = None  # It may trim the offsets.
        added = backend.get_added_tokens_decoder()
        true_ids = {}
        for spelled, token_id in self._tokenizer.special_ids.items():
            rules = ("single_word", "lstrip", "rstrip", "normalized")
            token = {rule: getattr(added.get(token_id), rule, False) for rule in rules}
            true_ids[tokenizers.AddedToken(self._escaped[spelled], **token)] = token_id
        backend.add_tokens(list(true_ids))
        own_ids = [backend.token_to_id(token.content) for token in true_ids]
        table = np.arange(max(self._tokenizer.vocab_size, max(own_ids) + 1), dtype=np.uint32)
        table[own_ids] = list(true_ids.values())
        return backend, table

    def encode(self, texts: Sequence[str]) -> list[Encoded]:
        """Adds no BOS and no EOS."""
        backend, true_ids = self._backend
        traded = [self._either_form.sub(lambda match: self._other_form[match[0]], text) for text in texts]
        return [
            Encoded(true_ids[encoding.ids], np.array(encoding.offsets, np.int64).reshape(-1, 2))
            for encoding in backend.encode_batch(traded, add_special_tokens=False)
        ]
