"""From a row to a prompt that the model is to answer itself, and back from its stored form."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from skerry.answers import Prompt
from skerry.data.chat.formats import Conversation, conversation_of, has_value, is_text, turns_of
from skerry.data.chat.messages import Malformed
from skerry.data.tokens.prepared import NO_TARGET, ROW_BYTE, is_token

_NO_REPLY = "?"


class PromptText(NamedTuple):
    text: str
    """For `Specials.encode`."""
    row: str
    """The rest of a `Prompt`, as JSON."""


class Question(NamedTuple):
    conversation: Conversation
    """Up to the reply."""
    expected: Any
    """The reply or the answer that the row has, if any."""


def before_last_reply(conversation: Conversation) -> Question:
    last = conversation.replies[-1] if conversation.replies else len(conversation.messages) - 1
    before = replace(conversation, messages=conversation.messages[:last], replies=[])
    return Question(before, conversation.messages[last]["content"])


def question_of(fields: Mapping[str, Any], is_formatted: bool) -> Question | None:
    """For a row that need not have a reply. None if it has no prompt. A text that `is_formatted` gets no template."""
    row = {part: value for part, value in fields.items() if has_value(value)}
    expected = row.pop("completion", None)
    whole = conversation_of(row | {"completion": _NO_REPLY}) if row.keys() & {"prompt", "messages"} else None
    if whole is None or not whole.messages:
        return None
    conversation, last_reply = before_last_reply(whole)
    if not any(message["content"].strip() for message in conversation.messages):
        return None
    if conversation.messages[-1]["role"] == "assistant":
        raise Malformed("its prompt ends with the assistant's turn, and an answer has to begin a new one")
    conversation.is_completion &= is_text(row.get("prompt"))
    conversation.is_formatted = conversation.is_completion and is_formatted
    if expected is None:
        expected = None if last_reply == _NO_REPLY else last_reply
    elif isinstance(expected, list) and all(isinstance(own, dict) and "role" in own for own in expected):
        expected = turns_of(expected, "assistant", "the completion")[-1]["content"]
    return Question(conversation, expected)


def row_of(question: Question, prompt: Any, columns: Mapping[Any, Any], place: str) -> str:
    """`prompt` is the cell of that column, if there is one."""
    messages = question.conversation.messages
    is_one_text = question.conversation.is_formatted or (has_value(prompt) and is_text(prompt))
    kept = {str(name): value for name, value in columns.items() if name != "prompt"}
    if question.expected is not None:
        kept.setdefault("answer", question.expected)
    return json.dumps([messages[-1]["content"] if is_one_text else messages, kept, place], default=str)


def stored(ids: np.ndarray, row: str) -> np.ndarray:
    row_bytes = np.frombuffer(row.encode(), np.uint8).astype(np.uint32)
    return np.concatenate([ids.astype(np.uint32), row_bytes | ROW_BYTE]) | np.uint32(NO_TARGET)


def prompt_in(document: np.ndarray) -> Prompt:
    tokens = is_token(document)
    row = json.loads(document[~tokens].astype(np.uint8).tobytes())
    return Prompt((document[tokens] % ROW_BYTE).tolist(), *row)
