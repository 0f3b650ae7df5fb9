"""Documents as they would be trained on, for a person to check."""

import itertools
import reprlib
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from skerry.data.chat.prompts import prompt_in
from skerry.data.preparing.prepare import Unit, describe_skipped
from skerry.data.preparing.tokenize import encoded
from skerry.data.readers.documents import Example
from skerry.data.sources.inputs import TOKENISED
from skerry.data.tokens.prepared import BRANCH, NO_TARGET, Tally, is_prompt
from skerry.data.tokens.tokenizer import Tokenizer
from skerry.errors import InputError
from skerry.text import printable

_MOST_TOKENS = 4096
_MOST_DOCUMENTS = 100_000
_MOST_CHARACTERS = 500_000_000


def _with_marks(marked: np.ndarray, tokenizer: Tokenizer, in_colour: bool) -> str:
    ids = (marked[:_MOST_TOKENS].astype(np.int64) % BRANCH).tolist()
    is_target = marked < NO_TARGET
    is_target[0] = False
    shown = [f"{len(marked):,} tokens, of which the {is_target.sum():,} within [[ ]] are targets:\n"]
    before = ""
    stop = 0
    for are_targets, run in itertools.groupby(is_target[:_MOST_TOKENS]):
        stop += len(list(run))
        # A run that is decoded alone could lose its first space.
        so_far = tokenizer.backend.decode(ids[:stop], skip_special_tokens=False)
        text = "\n".join(map(printable, so_far[len(before) :].split("\n")))
        before = so_far
        if are_targets:
            text = f"\x1b[32m[[{text}]]\x1b[0m" if in_colour else f"[[{text}]]"
        shown.append(text)
    return "".join(shown) + (" ..." if len(marked) > _MOST_TOKENS else "")


def _document(marked: np.ndarray, tokenizer: Tokenizer, in_colour: bool) -> str:
    if is_prompt(marked):
        ids, _, columns, _ = prompt_in(marked)
        text = tokenizer.backend.decode(ids[:_MOST_TOKENS], skip_special_tokens=False)
        lines = [f"a prompt of {len(ids):,} tokens:", *text.split("\n"), f"Rewards also get {reprlib.repr(columns)}"]
        return "\n".join(map(printable, lines))
    prompt, *answers = np.split(marked, np.flatnonzero(marked & BRANCH))
    if not answers:
        return _with_marks(marked, tokenizer, in_colour)
    chosen, rejected = (_with_marks(np.concatenate([prompt, own]), tokenizer, in_colour) for own in answers)
    return f"chosen: {chosen}\nrejected: {rejected}"


def shown(units: Sequence[Unit], count: int, in_colour: bool) -> Iterator[str]:
    """The first `count` documents."""
    wanted = count
    for unit in units:
        if not count:
            return
        if unit.files[0].format in TOKENISED:
            raise InputError(f"--show is for text and conversations, and {unit.files[0].path} holds ids. Remove it.")
        assert unit.chat
        with tempfile.TemporaryDirectory() as folder, closing(unit.documents(Path(folder, "shown"), Tally())) as read:
            documents = list(itertools.islice(read, count))
        count -= len(documents)
        for chunk in encoded(documents, unit.chat, bool(unit.settings.special_tokens)):
            for ids in np.split(chunk.ids.astype(np.int64), chunk.ends[:-1]):
                yield _document(ids, unit.chat.tokenizer, in_colour)
    if count and count == wanted:
        raise InputError("the sources hold no documents. Check the paths, and --text-column.")


def surveyed(units: Sequence[Unit]) -> tuple[str, Tally]:
    """Reads the documents as training would, but without tokenising them, and only the start of a large source."""
    tally = Tally()
    count = 0
    characters = 0
    for unit in units:
        with tempfile.TemporaryDirectory() as folder, closing(unit.documents(Path(folder, "shown"), tally)) as read:
            for document in read:
                count += 1
                characters += len(document.text if isinstance(document, Example) else document)
                if count >= _MOST_DOCUMENTS or characters >= _MOST_CHARACTERS:
                    return f"the first {count:,} documents (--out reads all); {describe_skipped(tally.skipped)}", tally
    return f"{count:,} documents; {describe_skipped(tally.skipped)}", tally
