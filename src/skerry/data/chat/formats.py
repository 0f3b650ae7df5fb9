"""From a row of Messages, ShareGPT, Alpaca, or prompt and completion, to the messages that templates expect."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
"""`role` and `content`, which are text, and whatever else the row gave for the template to read."""

_LISTS = ("messages", "conversations", "conversation")
_PAIRS = (("prompt", "completion"), ("instruction", "output"))
_BESIDE = ("input", "system", "history", "tools", "chat_template_kwargs")
_COLUMNS = {*_LISTS, *(name for pair in _PAIRS for name in pair), *_BESIDE}
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool"}
# Each template reads a reply's reasoning under one of these.
_REASONING = ("reasoning_content", "thinking", "reasoning")
_SAVED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")
COLUMNS_WANTED = "messages, conversations, instruction and output, or prompt and completion"


class Malformed(ValueError):
    """A row that cannot be trained on. The message says why."""


@dataclass
class Conversation:
    messages: list[Message]
    replies: list[int]
    """The numbers of the messages that carry loss."""
    tools: list[Any] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """Further variables for the template, such as `enable_thinking`."""
    is_completion: bool = False
    """It was two texts, which make sense end to end where there is no template."""


def chat_columns(names: Iterable[object], messages_in: str | None = None) -> dict[str, Any]:
    """The columns that make a conversation, by their usual names. Empty if they make none."""
    columns = {str(name).strip().lower(): name for name in names}
    found = {usual: name for usual, name in columns.items() if usual in (_BESIDE if messages_in else _COLUMNS)}
    if messages_in and messages_in.strip().lower() in columns:
        found["messages"] = columns[messages_in.strip().lower()]
    is_whole = any(name in found for name in _LISTS) or any(found.keys() >= set(pair) for pair in _PAIRS)
    return found if is_whole else {}


def _parsed(value: Any, what: str) -> Any:
    """A cell of a table may hold JSON, or what pandas writes for a list."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        try:
            return ast.literal_eval(value.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise Malformed(f"{what} is text that is not valid JSON") from None


def _of_kind(value: Any, kind: type, what: str) -> Any:
    value = _parsed(value, what)
    if not isinstance(value, kind):
        raise Malformed(f"{what} holds a {type(value).__name__}, not {'a list' if kind is list else 'an object'}")
    return value


def _is_missing(value: object) -> bool:
    return value is None or value != value  # pandas writes NaN.


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _text(content: Any, what: str) -> str:
    if _is_missing(content):
        return ""
    if isinstance(content, str | int | float):
        return str(content)
    if isinstance(content, list) and all(isinstance(part, str) or _is_text_part(part) for part in content):
        return "".join(part if isinstance(part, str) else part["text"] for part in content)
    raise Malformed(f"{what} is neither text nor a list of text parts")


def _tool_result(content: Any) -> str:
    if isinstance(content, dict) or (isinstance(content, list) and not (content and all(map(_is_text_part, content)))):
        return json.dumps(content, ensure_ascii=False)
    return _text(content, "a tool's result")


def _tool_call(given: Any) -> dict[str, Any]:
    call = _of_kind(given, dict, "a tool call")
    if "function" not in call:
        call = {"type": "function", "function": call}
    function = _of_kind(call["function"], dict, "a tool call's function")
    if not isinstance(function.get("name"), str):
        raise Malformed("a tool call has no name")
    arguments = _parsed(function.get("arguments") or {}, "a tool call's arguments")
    return call | {"function": function | {"arguments": arguments}}


def _message(given: Any) -> Message:
    given = _of_kind(given, dict, "a message")
    message = {key: value for key, value in given.items() if value is not None}
    role = message.pop("role", None) or message.pop("from", None)
    if not isinstance(role, str):
        raise Malformed("a message has no `role` or `from`")
    role = role.strip().lower()
    if not given.keys() & {"content", "value", "tool_calls"}:
        raise Malformed("a message has no `content` or `value`")
    content = message.pop("content", message.pop("value", None))
    calls = message.pop("tool_calls", None)
    if role == "function_call":  # ShareGPT has a call as a turn of its own.
        call = _parsed(content, "a function_call")
        calls = call if isinstance(call, list) else [call]
        role = "assistant"
        content = ""
    role = _ROLES.get(role, role)
    content = _tool_result(content) if role == "tool" else _text(content, "a message's content")
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in _of_kind(calls, list, "tool_calls")]
    if reasoning := next(filter(None, map(message.get, _REASONING)), None):
        message |= dict.fromkeys(_REASONING, reasoning)
    return {"role": role, "content": content, **message}


def _messages(value: Any, column: str) -> list[Message]:
    return [_message(item) for item in _of_kind(value, list, column)]


def _turns(value: Any, role: str, column: str) -> list[Message]:
    """A prompt or a completion, which is text or a list of messages."""
    if isinstance(value, list) or (isinstance(value, str) and _SAVED_MESSAGES.match(value)):
        return _messages(value, column)
    return [{"role": role, "content": _text(value, column)}]


def _instruction(row: Mapping[str, Any]) -> list[Message]:
    """Alpaca's question, after any earlier pairs of question and answer."""
    messages = []
    for pair in _of_kind(row.get("history") or [], list, "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise Malformed("history is not a list of pairs of question and answer")
        messages += [*_turns(pair[0], "user", "history"), *_turns(pair[1], "assistant", "history")]
    texts = [_text(row.get(column), column) for column in ("instruction", "input")]
    return [*messages, {"role": "user", "content": "\n\n".join(text for text in texts if text.strip())}]


def conversation_of(fields: Mapping[str, Any]) -> Conversation | None:
    """`fields` are by the names that `chat_columns` gives. None for a row with nothing in them."""
    row = {name: value for name, value in fields.items() if not _is_missing(value) and value not in ("", [])}
    context: list[Message] = []  # Any replies in it carry no loss.
    is_completion = False
    if column := next((name for name in _LISTS if name in row), None):
        messages = _messages(row[column], column)
    elif "prompt" in fields and "completion" in row:
        context = _turns(row.get("prompt"), "user", "prompt")
        messages = _turns(row["completion"], "assistant", "completion")
        is_completion = len(context) == len(messages) == 1 and not isinstance(row["completion"], list)
    elif "instruction" in fields and "output" in row:
        messages = [*_instruction(row), {"role": "assistant", "content": _text(row["output"], "output")}]
    else:
        return None

    if "system" in row and all(message["role"] != "system" for message in context + messages):
        context.insert(0, {"role": "system", "content": _text(row["system"], "system")})
        is_completion = False
    replies = [
        number
        for number, message in enumerate(messages, len(context))
        if message["role"] == "assistant" and message.get("weight") != 0
    ]
    tools = [_of_kind(tool, dict, "a tool") for tool in _of_kind(row.get("tools", []), list, "tools")]
    options = _of_kind(row.get("chat_template_kwargs", {}), dict, "chat_template_kwargs")
    return Conversation(context + messages, replies, tools or None, options, is_completion)
