"""What a template has left out of a conversation. It goes by the text that was rendered."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from skerry.data.chat.dialect import Dialect
from skerry.data.chat.formats import Conversation
from skerry.data.chat.messages import Malformed, Message
from skerry.data.chat.template import Rendered
from skerry.data.tokens.prepared import Doubt

_ACCOUNTED_FOR = ("role", "content", "reasoning", "tool_calls", "weight", "tool_call_id", "id", "type")


def _squashed(text: str) -> str:
    return "".join(text.split())


class Written:
    """Some text, in which a part counts as written whatever became of its whitespace, and also if it is quoted."""

    def __init__(self, text: str) -> None:
        self._text = _squashed(text)
        self._reached = 0  # Parts are asked for in order, so that searching from here takes linear time.

    def has(self, part: str) -> bool:
        return any(map(self._find, _spellings(part)))

    def _find(self, spelling: str) -> bool:
        wanted = _squashed(spelling)
        place = self._text.find(wanted, self._reached)
        self._reached = max(self._reached, place)
        return place >= 0 or wanted in self._text


def _spellings(text: str) -> Iterator[str]:
    yield text
    yield json.dumps(text, ensure_ascii=False)[1:-1]
    yield json.dumps(text)[1:-1]
    yield repr(text)[1:-1]


def _leaves(value: Any) -> Iterator[str]:
    """Its texts and numbers. Templates have their own words for true, false and null."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def lost_from(message: Message, written: Written) -> set[Doubt]:
    """The kinds of part that a message has, and its text has not."""
    parts: dict[Doubt, Any] = {
        "reasoning": message.get("reasoning"),
        "content": message["content"],
        "tools": [call["function"] for call in message.get("tool_calls", [])],
    }
    return {kind for kind, value in parts.items() if not all(map(written.has, _leaves(value)))}


def lost_from_the_rest(
    conversation: Conversation, dialect: Dialect, whole: Rendered, others: Sequence[str], checked: set[int]
) -> set[Doubt]:
    """Of all but the replies that have been `checked`. `others` are any further texts that it has become.

    Raises Malformed for a message that is left out altogether.
    """
    everywhere = Written("".join([*others, whole.text]))
    learnt = set(conversation.replies)
    lost: set[Doubt] = set()
    for number, message in enumerate(conversation.messages):
        role = message["role"]
        if pieces := whole.pieces.get(number):
            written = Written(whole.text[pieces[0].start : pieces[-1].stop])
        else:
            written = everywhere
            is_usual = role in ("system", "user", "assistant")
            is_there = written.has(message["content"]) and (is_usual or dialect.writes(role))
            if number not in checked and message["content"].strip() and not is_there:
                raise Malformed(f"the chat template leaves out its message {number + 1}, whose role is {role!r}")
        if number not in checked:
            own = lost_from(message, everywhere if role == "system" else written)
            # A model in use does not meet its earlier thoughts either.
            lost |= own if number in learnt else own - {"reasoning"}
        for key, value in message.items():
            is_accounted_for = key in _ACCOUNTED_FOR or (key == "name" and role == "tool")
            if not is_accounted_for and not all(map(written.has, _leaves(value))):
                lost.add(f"key {key}")

    names = [tool.get("function", tool).get("name") for tool in conversation.tools or []]
    if names and not (dialect.lists_tools and all(map(everywhere.has, _leaves(names)))):
        lost.add("tools")
    return lost
