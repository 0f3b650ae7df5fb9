"""A conversation as its template's text, with the characters that carry loss: each reply and its end-of-turn token."""

import datetime
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from skerry.config.load import read_text
from skerry.data.chat.formats import Conversation, Malformed, Message
from skerry.data.chat.template import Piece, Rendered, Template
from skerry.data.specials import Encoded, Specials
from skerry.data.store import Doubt
from skerry.data.tokenizer import Tokenizer, load_tokenizer
from skerry.data.tokenizer_files import Templates
from skerry.errors import InputError
from skerry.hashing import digest

USUAL_DATE = datetime.date(2026, 1, 1)
_QUESTION: Message = {"role": "user", "content": "Where?"}
_ANSWER = "Yonder"
_TEMPLATE_ENDINGS = (".jinja", ".jinja2", ".j2", ".txt")


class Span(NamedTuple):
    start: int
    stop: int


class Marked(NamedTuple):
    text: str
    """For `Specials.encode`."""
    targets: list[Span]


def is_target(encoded: Encoded, targets: Iterable[Span]) -> np.ndarray:
    """For each token, whether it has a character that is a target. The first has nothing to be predicted from."""
    starts, stops = encoded.offsets.T
    marks = np.zeros(len(starts), bool)
    for span in targets:
        marks |= (starts < span.stop) & (stops > span.start)
    marks[:1] = False
    return marks


def templates_named(name: str) -> Templates:
    """What `data.chat_template` gives."""
    if "{{" in name or "{%" in name:
        return {"default": name}
    path = Path(name).expanduser()
    if path.suffix in _TEMPLATE_ENDINGS or (path.is_file() and path.suffix != ".json"):
        return {"default": read_text(path, "chat template")}
    try:
        templates = load_tokenizer(path.parent if path.is_file() else name).templates
    except InputError as error:
        reason = str(error).partition(". Set ")[0]
        raise InputError(f"data.chat_template = {name!r} is no template, nor a file with one, and {reason}.") from None
    if not templates:
        raise InputError(f"data.chat_template = {name!r} is a tokenizer with no template. Name an instruct model's.")
    return templates


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(str(key)): _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _with_arguments_as_text(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", []):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message


def _common_start(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071


def _joined(pieces: Iterable[Piece]) -> list[Span]:
    spans: list[Span] = []
    for start, stop, _ in pieces:
        if spans and spans[-1].stop == start:
            start = spans.pop().start
        spans.append(Span(start, stop))
    return spans


class _Probe(NamedTuple):
    """What a template makes of made-up conversations."""

    headers: list[str]
    """What may begin a reply's turn and is no part of the reply, longest first."""
    missing_cue: str
    """The header, if the template does not write it when asked for a generation prompt."""


class Chat:
    """A tokenizer's way with conversations. For one thread at a time, but for `specials`."""

    def __init__(self, tokenizer: Tokenizer, date: datetime.date | None) -> None:
        self.tokenizer = tokenizer
        self.specials = Specials(tokenizer)
        self._date = date or USUAL_DATE
        self.fingerprint = digest(tokenizer.templates, self._date.isoformat()) if tokenizer.templates else None
        self._named_tokens = {key: value for key, value in tokenizer.settings.items() if key.endswith("_token")}
        self._probes: dict[str, _Probe] = {}
        """By the template's options, as JSON."""
        self._next_special = re.compile(rf"\s*({self.specials.pattern.pattern})")

    @cached_property
    def _templates(self) -> dict[str, Template]:
        if not self.tokenizer.templates:
            raise InputError(
                "conversations need a chat template, and this tokenizer has none. Use an instruct model, or set "
                "data.chat_template to a Jinja file or to the Hub id of a model that has one."
            )
        return {name: Template(source, self._date) for name, source in self.tokenizer.templates.items()}

    def _render(self, messages: Sequence[Message], variables: Mapping[str, object]) -> Rendered:
        templates = self._templates
        names = ["tool_use", "default"] if variables.get("tools") else ["default"]
        template = templates[next((name for name in names if name in templates), min(templates))]
        variables = {
            **self._named_tokens,
            "tools": None,
            "documents": None,
            "add_generation_prompt": False,
            **variables,
        }
        try:
            try:
                return template.render(messages, variables)
            except TypeError:  # Some templates take a call's arguments only as text.
                return template.render([_with_arguments_as_text(message) for message in messages], variables)
        except Exception as error:  # A template is a program, and may raise anything.
            raise Malformed(f"the chat template refuses it ({error})") from None

    def _probe(self, options: Mapping[str, object]) -> _Probe:
        key = json.dumps(options, sort_keys=True)
        if key in self._probes:
            return self._probes[key]
        plain = self._render([_QUESTION], options).text
        cued = self._render([_QUESTION], {**options, "add_generation_prompt": True}).text
        cue = cued[len(_common_start(plain, cued)) :]
        # A template may write a turn differently when it is the last.
        turns = [{**_QUESTION}, {"role": "assistant", "content": _ANSWER}]
        rendered = self._render([*turns, *map(dict, turns)], options)
        openings = []
        for number in (1, 3):
            own = "".join(rendered.text[start:stop] for start, stop, _ in rendered.pieces.get(number, []))
            openings.append(own.partition(_ANSWER)[0])
        headers = [cue, *(_common_start(cue, opening) for opening in openings)] if cue else openings
        self._probes[key] = _Probe(sorted(headers, key=len, reverse=True), "" if cue else openings[-1].rstrip(" "))
        return self._probes[key]

    def _reply(self, rendered: Rendered, number: int, headers: Sequence[str]) -> list[Span]:
        text = rendered.text
        pieces = rendered.pieces.get(number, [])
        spans = _joined(piece for piece in pieces if piece.is_generated)
        if not spans and pieces:
            spans = _joined(pieces)
            start, stop = spans[0]
            header = next((header for header in headers if text.startswith(header, start, stop)), "")
            spans[0] = Span(start + len(header), stop)
        while spans and not text[spans[-1].start : spans[-1].stop].strip() and len(spans) > 1:
            spans.pop()
        if not spans:
            return []

        start, stop = spans[-1]
        stop = start + len(text[start:stop].rstrip())
        is_ended = any(match.end() == stop for match in self.specials.pattern.finditer(text, start, stop))
        # Where a turn has no token to end it, the model stops by writing the first of the next turn.
        if not is_ended and (following := self._next_special.match(text, stop)):
            stop = following.end()
        return [span for span in (*spans[:-1], Span(start, stop)) if span.stop > span.start]

    def marked(self, conversation: Conversation, on_all: bool, keeps_specials: bool, doubts: Counter[Doubt]) -> Marked:
        """Raises Malformed. With `keeps_specials`, a message's spelling of a special token is that token."""
        parts: list[Any] = [conversation.messages, conversation.tools]
        messages, tools = parts if keeps_specials else _each_text(parts, self.specials.escaped)
        if [messages, tools] != parts:
            doubts["special"] += 1
        if conversation.is_completion and not self.tokenizer.templates:
            text, targets = self._end_to_end(messages[0]["content"], messages[1]["content"])
        else:
            rendered = self._render(messages, {**conversation.options, "tools": tools})
            _check_nothing_is_left_out(rendered, messages, [] if on_all else conversation.replies)
            if any(name not in rendered.text for name in _tool_names(messages, tools or [])):
                doubts["tools"] += 1
            text = rendered.text
            headers = [] if on_all else self._probe(conversation.options).headers
            targets = [span for number in conversation.replies for span in self._reply(rendered, number, headers)]
        return Marked(text, [Span(0, len(text))] if on_all else targets)

    def _end_to_end(self, prompt: str, completion: str) -> Marked:
        spelled = self.tokenizer.backend.id_to_token
        if self.tokenizer.bos_id is not None:
            prompt = spelled(self.tokenizer.bos_id) + prompt
        text = prompt + completion + self._named_tokens["eos_token"]
        return Marked(text, [Span(len(prompt), len(text))])

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The ids after which the model gives its reply."""
        escaped = _each_text(list(messages), self.specials.escaped)
        try:
            text = self._render(escaped, {"add_generation_prompt": True}).text + self._probe({}).missing_cue
        except Malformed as reason:
            raise InputError(f"cannot make a prompt of this conversation: {reason}.") from None
        return self.specials.encode([text])[0].ids.tolist()

    def question(self, text: str) -> list[int]:
        """A prompt of one user's message. With no template it is the text alone, as in training."""
        if not self.tokenizer.templates:
            return self.tokenizer.prompt(text)
        return self.prompt([{"role": "user", "content": text}])

    @cached_property
    def end_of_turn(self) -> int | None:
        """The token that ends a reply, if there is one that text does not have."""
        example = Conversation([_QUESTION, {"role": "assistant", "content": _ANSWER}], [1], is_completion=True)
        try:
            marked = self.marked(example, on_all=False, keeps_specials=True, doubts=Counter())
        except Malformed:
            return None
        (encoded,) = self.specials.encode([marked.text])
        last = encoded.ids[is_target(encoded, marked.targets)][-1:].tolist()
        added = {self.tokenizer.eos_id, *self.tokenizer.backend.get_added_tokens_decoder()}
        return last[0] if last and last[0] in added else None


def _tool_names(messages: Iterable[Message], tools: Iterable[Any]) -> list[str]:
    calls = [call for message in messages for call in message.get("tool_calls", [])]
    functions = [own.get("function", own) for own in (*calls, *tools)]
    return [str(function.get("name", "")) for function in functions if isinstance(function, dict)]


def _check_nothing_is_left_out(rendered: Rendered, messages: Sequence[Message], replies: Sequence[int]) -> None:
    """Most templates pass over a role that they do not know, without a word."""
    for number, message in enumerate(messages):
        if number in rendered.pieces:
            continue
        if message["content"].strip() not in rendered.text:
            raise Malformed(f"the chat template leaves out its message {number + 1}, whose role is {message['role']!r}")
        if number in replies and message["content"].strip():
            raise InputError(
                "this chat template writes the replies outside its loop over the messages, so they cannot be told "
                "from the rest. Set data.chat_template to another, or data.loss_on = 'all'."
            )
