"""Telling the user what reading has left out of their documents, or may have got wrong."""

import logging
from collections.abc import Iterable

from skerry.config.data import SourceConfig
from skerry.data.tokens.prepared import Doubt, ShardCounts, Tally
from skerry.redaction import redacted
from skerry.text import printable

log = logging.getLogger(__name__)

_OTHER_TEMPLATE = "Set data.chat_template to one that has a place for"
_WARNINGS: dict[Doubt, str] = {
    "special": "spell a special token, which stays text. If a template has been applied to them, set "
    "data.special_tokens = true; if not, false says so",
    "both": "have a text column, which is used, and a conversation beside it. To train on that, set "
    "data.format = 'chat'",
    "tools": f"have tools or tool calls that the chat template leaves out. {_OTHER_TEMPLATE} them",
    "reasoning": f"have reasoning that the chat template leaves out, so it is not learnt. {_OTHER_TEMPLATE} it, "
    "or write it into the replies' content",
    "content": "have text that the chat template leaves out or changes. `skerry prepare --show` shows what is left",
    "blank": "have an empty question or reply, which is trained on as it is. Fill it in, or remove the row",
    "weights": "give a reply a weight other than 0 or 1. It is learnt like any other",
}
_NOTES: dict[Doubt, str] = {
    "marked": "have replies that are marked as not to be learnt. Those carry no loss",
    "split": "became several examples each, so that every reply is learnt as the model will meet it",
}
_NAMED = {
    "column": "have columns that are not trained on: {}. To give one a part, or to say which are wanted, "
    "set data.columns",
    "key": "have messages with keys that the chat template leaves out: {}. Move what is to be learnt into the content",
}
_MOST_NAMES = 12


def tally_of(shards: Iterable[ShardCounts]) -> Tally:
    tally = Tally()
    for shard in shards:
        tally.skipped.update(shard["skipped"])
        tally.doubts.update(shard.get("doubts", {}))
    return tally


def warn_of_doubts(name: str, settings: SourceConfig, tally: Tally) -> None:
    def say(level: int, count: int, words: str) -> None:
        if count:
            log.log(level, "%s documents of %s %s.", f"{count:,}", redacted(name), words)

    for doubt, words in _WARNINGS.items():
        if doubt != "special" or settings.special_tokens is not False:
            say(logging.WARNING, tally.doubts[doubt], words)
    for doubt, words in _NOTES.items():
        say(logging.INFO, tally.doubts[doubt], words)
    for kind, words in _NAMED.items():
        counts = {own.removeprefix(f"{kind} "): n for own, n in tally.doubts.items() if own.startswith(f"{kind} ")}
        names = ", ".join(printable(own[:40]) for own in list(counts)[:_MOST_NAMES])
        more = f" and {len(counts) - _MOST_NAMES:,} more" if len(counts) > _MOST_NAMES else ""
        say(logging.WARNING, max(counts.values(), default=0), words.format(names + more))
