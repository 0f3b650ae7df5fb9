"""From a row of preference data to its two conversations."""

import os
from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from skerry.data.chat.formats import Conversation, conversation_of, has_value, is_text, turns_of
from skerry.data.chat.messages import Malformed
from skerry.data.chat.replies import Marked

_NO_PROMPT = "it has no prompt, and its answers do not begin with one. Name the prompt's column in data.columns"


class Pair(NamedTuple):
    chosen: Marked
    rejected: Marked

    @property
    def text(self) -> str:
        return self.chosen.text + self.rejected.text


def _of_whole_texts(texts: list[str]) -> list[Conversation]:
    """Both begin with the prompt, in whatever form their author gave it."""
    prompt = os.path.commonprefix(texts).removesuffix(" ")  # noqa: RUF071
    if not prompt.strip():
        raise Malformed(_NO_PROMPT)
    question = {"role": "user", "content": prompt}
    answers = [{"role": "assistant", "content": text.removeprefix(prompt)} for text in texts]
    return [Conversation([question, answer], replies=[1], is_formatted=True) for answer in answers]


def _from_where_they_part(chosen: Conversation, rejected: Conversation) -> list[Conversation]:
    """Replies that both have are context."""
    alike = takewhile(lambda both: both[0] == both[1], zip(chosen.messages, rejected.messages, strict=False))
    shared = len(list(alike))
    if not shared and chosen.messages[0]["role"] == "assistant":
        raise Malformed(_NO_PROMPT)
    return [replace(own, replies=[number for number in own.replies if number >= shared]) for own in (chosen, rejected)]


def conversations_of(fields: Mapping[str, Any]) -> list[Conversation]:
    """The chosen one and the rejected one, or none if either answer is empty. `fields` are by their parts."""
    row = {part: value for part, value in fields.items() if has_value(value)}
    if not row.keys() >= {"completion", "rejected"}:
        return []
    answers = [row.pop("completion"), row.pop("rejected")]
    if isinstance(row.get("prompt"), dict) and "messages" in row["prompt"]:  # As in OpenAI's files.
        request = row.pop("prompt")
        row |= {part: request[part] for part in ("messages", "tools") if has_value(request.get(part))}
    if "messages" in row and turns_of(row["messages"], "user", "messages")[-1]["role"] == "assistant":
        del row["messages"]  # It is a copy of the chosen conversation.

    if row.keys() & {"messages", "prompt"}:
        chosen, rejected = (conversation_of(row | {"completion": answer}) for answer in answers)
    elif all(map(is_text, answers)):
        return [replace(own, unread=list(row)) for own in _of_whole_texts(list(map(str, answers)))]
    else:
        chosen, rejected = (conversation_of(row | {"messages": answer}) for answer in answers)
    return _from_where_they_part(chosen, rejected) if chosen and rejected else []
