"""From a row of Messages, ShareGPT, Alpaca, or questions and answers, to a conversation."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from skerry.data.chat.messages import (
    JsonObject,
    Malformed,
    Message,
    is_false,
    is_missing,
    messages_of,
    of_kind,
    text_of,
)

_PAIRS = (("prompt", "completion"), ("instruction", "output"))
"""These go together, whatever else there is."""
_USUAL_NAMES = {
    "messages": ("messages", "conversations", "conversation", "contents"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "user", "human", "input", "inputs"),
    "completion": (
        *("completion", "output", "response", "solution", "answer", "reply", "assistant", "target", "targets"),
        "chosen",
    ),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
    "tools": ("tools", "functions"),
    "label": ("label", "kto_tag"),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
"""For each part that a column can play, best first."""
_PREFERENCES = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
)
_SAVED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")
COLUMNS_WANTED = "messages, conversations, or a pair such as prompt and completion, or question and answer"


class Wanted(NamedTuple):
    """What a table's rows are read as."""

    pairs: bool = True
    """Otherwise a preference pair is its chosen conversation alone."""
    replies: bool = True
    """Otherwise a row needs only a prompt."""
    prompts: bool = False
    """Each example gives way to its prompt, which keeps the row's columns."""

    @classmethod
    def by(cls, objective: str | None) -> "Wanted":
        if objective == "grpo":
            return cls(pairs=False, replies=False, prompts=True)
        return cls(pairs=objective != "likelihood")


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
    is_formatted: bool = False
    """It is two texts that go end to end, even where there is a template."""
    unread: list[str] = field(default_factory=list)
    """The parts of the row that have a value, and no place in it."""


def _plain(name: object) -> str:
    return str(name).strip().lower()


def _preference_columns(columns: Collection[str], given: Mapping[str, str]) -> dict[str, str]:
    """The chosen answer plays the part of the completion."""
    free = set(columns) - {name for part, name in given.items() if part not in ("chosen", "rejected")}
    for usual in [] if "completion" in given else _PREFERENCES:
        chosen, rejected = given.get("chosen", usual[0]), given.get("rejected", usual[1])
        if {chosen, rejected} <= free:
            return {"completion": chosen, "rejected": rejected}
    return {}


def _of_a_prompt(found: dict[str, str], columns: Collection[str], given: Mapping[str, str]) -> dict[str, str]:
    """The completion is the answer that a reward expects. As in TRL, a column called `prompt` is all of it."""
    unwanted = ["label", "reasoning", *(["input", "history"] if found.get("prompt") == "prompt" else [])]
    found = {part: name for part, name in found.items() if part in given or part not in unwanted}
    expected = next(
        (name for name in ("answer", "ground_truth", found.get("completion"), "label") if name in columns), None
    )
    return found | {"completion": expected} if expected and "completion" not in given else found


def chat_columns(names: Iterable[object], given: Mapping[str, str], read_as: Wanted) -> dict[str, Any]:
    """By part, the columns that make a conversation or a pair. Empty if they make none, or lack one that is `given`."""
    columns = {_plain(name): name for name in names}
    if not {_plain(name) for name in given.values()} <= columns.keys():
        return {}
    found = {part: _plain(name) for part, name in given.items()}
    preference = _preference_columns(columns, found) if read_as.pairs else {}
    found.pop("rejected", None)
    if chosen := found.pop("chosen", None):
        found["completion"] = chosen
    wanted = dict(_USUAL_NAMES)
    if "messages" in found:
        del wanted["prompt"]
    elif "prompt" in found or ("completion" in found and not chosen):
        del wanted["messages"]
    elif not (preference or chosen) and (pair := next((own for own in _PAIRS if columns.keys() >= set(own)), None)):
        found |= dict(zip(("prompt", "completion"), pair, strict=True))
    if preference:
        found |= preference
        del wanted["reasoning"], wanted["label"]  # They could be of either answer.
    for part, usual in wanted.items():
        name = next((name for name in usual if name in columns and name not in found.values()), None)
        if name and part not in found:
            found[part] = name
    if found.get("completion") == (chosen or "chosen") and not found.keys() & {"messages", "prompt", "rejected"}:
        found["messages"] = found.pop("completion")  # It has the prompt in it.
    if not read_as.replies:
        found = _of_a_prompt(found, columns, given)
    needed = {"prompt", "completion"} if read_as.replies else {"prompt"}
    is_whole = bool(preference) or "messages" in found or found.keys() >= needed
    return {part: columns[name] for part, name in found.items()} if is_whole else {}


def _messages(value: Any, column: str) -> list[Message]:
    return [message for item in of_kind(value, list, column) for message in messages_of(item)]


def has_value(cell: Any) -> bool:
    return not is_missing(cell) and cell not in ("", [])


def is_text(cell: Any) -> bool:
    """As against messages, which a table has as text too."""
    return not isinstance(cell, list | dict) and not (isinstance(cell, str) and _SAVED_MESSAGES.match(cell))


def turns_of(value: Any, role: str, column: str) -> list[Message]:
    """A prompt or a completion, which is text, a message or a list of them."""
    if is_text(value):
        return [{"role": role, "content": text_of(value, column)}]
    return messages_of(value) if isinstance(value, dict) else _messages(value, column)


def _question(row: JsonObject) -> list[Message]:
    """The prompt with its input, after any earlier pairs of question and answer. It takes those out of the row."""
    messages = []
    for pair in of_kind(row.pop("history", []), list, "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise Malformed("history is not a list of pairs of question and answer")
        messages += [*turns_of(pair[0], "user", "history"), *turns_of(pair[1], "assistant", "history")]
    messages += turns_of(row.pop("prompt", None), "user", "the prompt")
    if "input" in row:
        texts = [messages[-1]["content"], text_of(row.pop("input"), "the input")]
        messages[-1]["content"] = "\n\n".join(text for text in texts if text.strip())
    return messages


def _tool(given: Any) -> JsonObject:
    """OpenAI's older form is the bare function, and Anthropic's calls its parameters `input_schema`."""
    tool = of_kind(given, dict, "a tool")
    if "function" in tool or "name" not in tool:
        return tool
    function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}


def is_marked_bad(fields: Mapping[str, Any]) -> bool:
    """As in the files for KTO. A number might as well be a class."""
    return is_false(fields.get("label"))


def conversation_of(fields: Mapping[str, Any]) -> Conversation | None:
    """`fields` are by the parts that `chat_columns` gives. None for a row with nothing in them."""
    row = {part: value for part, value in fields.items() if has_value(value)}
    is_completion = row.keys() <= {"prompt", "completion", "label"} and not isinstance(row.get("completion"), list)
    context: list[Message] = []  # Any replies in it carry no loss.
    if "messages" in row:
        messages = _messages(row.pop("messages"), "messages")
        if "completion" in row and messages and messages[-1]["role"] != "assistant":
            context = messages
            messages = turns_of(row.pop("completion"), "assistant", "the completion")
    elif "prompt" in fields and "completion" in row:
        context = _question(row)
        messages = turns_of(row.pop("completion"), "assistant", "the completion")
        if all(message in messages for message in context):  # The completion is the whole conversation.
            context = []
    else:
        return None

    if "system" in row and all(message["role"] != "system" for message in context + messages):
        context.insert(0, {"role": "system", "content": text_of(row.pop("system"), "system")})
    replies = [
        number
        for number, message in enumerate(messages, len(context))
        if message["role"] == "assistant" and message.get("weight", 1) > 0
    ]
    messages = context + messages
    if "reasoning" in row and replies and "reasoning" not in messages[replies[-1]]:
        messages[replies[-1]]["reasoning"] = text_of(row.pop("reasoning"), "reasoning")
    if str(row.get("label")).strip().lower() == "true":
        del row["label"]
    tools = [_tool(tool) for tool in of_kind(row.pop("tools", []), list, "tools")]
    options = of_kind(row.pop("chat_template_kwargs", {}), dict, "chat_template_kwargs")
    return Conversation(
        messages, replies, tools or None, options, is_completion and len(messages) == 2, unread=list(row)
    )
