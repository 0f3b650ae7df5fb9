"""How a template takes each part of a conversation, and how it begins and ends a reply.

All of it is found by rendering made-up conversations, so that no template is known by name.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from skerry.data.chat.messages import REASONING_KEYS, Malformed, Message, ToolCall
from skerry.data.chat.template import Rendered, Runaway, Template
from skerry.errors import InputError

THINK = "<think>"
END_THINK = "</think>"
THOUGHT = "Pondering"
"""Of the made-up conversations."""
_ASKED = "Whither"
_SAID = "Yonder"
QUESTION: Message = {"role": "user", "content": _ASKED}
ANSWER: Message = {"role": "assistant", "content": _SAID}
_THOUGHTFUL = (QUESTION, ANSWER | {"reasoning": THOUGHT})
_RESULT: Message = {"role": "tool", "name": "sound", "content": "Shoal"}
_PARAMETERS = {"type": "object", "properties": {"at": {"type": "string", "description": "Where."}}, "required": ["at"]}
TOOLS = [{"type": "function", "function": {"name": "sound", "description": "Fathoms.", "parameters": _PARAMETERS}}]
_THINKING_SWITCHES: tuple[dict[str, Any], ...] = ({"enable_thinking": True}, {"thinking": True}, {})
"""The variables that may turn a template's thinking mode on, in the order in which they are tried."""
_WORD = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)


def calling(*places: str) -> Message:
    calls = [{"type": "function", "function": {"name": "sound", "arguments": {"at": place}}} for place in places]
    return {"role": "assistant", "content": "", "tool_calls": calls}


class Span(NamedTuple):
    start: int
    stop: int


def shared_start(one: str, other: str) -> int:
    """How many characters two texts begin with alike, in whole words and tags."""
    length = 0
    for own, theirs in zip(_WORD.finditer(one), _WORD.finditer(other), strict=False):
        if own[0] != theirs[0]:
            break
        length = own.end()
    return length


def spans_of(rendered: Rendered, number: int) -> list[Span]:
    """What the template wrote for a message, or what it has marked of that. Blank ones at the end are left out."""
    pieces = rendered.pieces.get(number, [])
    spans: list[Span] = []
    for start, stop, _ in [piece for piece in pieces if piece.is_generated] or pieces:
        if spans and spans[-1].stop == start:
            start = spans.pop().start
        spans.append(Span(start, stop))
    while len(spans) > 1 and not rendered.text[slice(*spans[-1])].strip():
        spans.pop()
    return spans


def leaves_thought_open(prompt: str) -> bool:
    return prompt[-2 * len(THINK) :].rstrip().endswith(THINK)


class _Form(NamedTuple):
    """How messages are given to a template."""

    in_parts: bool = False
    """A content is a list of parts, as for a model that sees images."""
    thought_as_part: bool = False
    arguments_as_text: bool = False
    numbers_calls: bool = False
    """Calls and their results get ids of nine letters or digits, which Mistral's templates insist on."""

    def _message(self, message: Message) -> Message:
        message = dict(message)
        thought = message.pop("reasoning", None)
        if self.in_parts or (thought and self.thought_as_part):
            message["content"] = [{"type": "text", "text": message["content"]}]
        if thought and self.thought_as_part:
            message["content"].insert(0, {"type": "thinking", "thinking": thought})
        elif thought:
            message |= dict.fromkeys(REASONING_KEYS, thought)
        if "tool_calls" in message:
            message["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        return message

    def _call(self, call: ToolCall) -> ToolCall:
        function = dict(call["function"])
        if self.arguments_as_text:
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False, default=str)
        return call | {"function": function}

    def of(self, messages: Iterable[Message]) -> list[Message]:
        formed = [self._message(message) for message in messages]
        if self.numbers_calls:
            ids: dict[object, str] = {}
            unanswered: list[str] = []
            for number, message in enumerate(formed):
                for place, call in enumerate(message.get("tool_calls", [])):
                    given = call.get("id")
                    fits = isinstance(given, str) and len(given) == 9 and given.isalnum()
                    ids[given] = call["id"] = given if fits else f"{number:06}{place:03}"
                    unanswered.append(call["id"])
                if message["role"] == "tool" and unanswered:
                    oldest = unanswered.pop(0)
                    message["tool_call_id"] = ids.get(message.get("tool_call_id") or "", oldest)
        return formed


class _Cue(NamedTuple):
    text: str
    """What stands before a reply."""
    is_written: bool
    """Some templates do not write it when asked for a generation prompt."""


class Dialect:
    """Of one template with one set of variables."""

    def __init__(self, template: Template, variables: Mapping[str, object], special: re.Pattern[str], eos: str) -> None:
        """`special` matches the spelling of any token that was added to the vocabulary."""
        self._template = template
        self._variables = {"tools": None, "documents": None, "add_generation_prompt": False, **variables}
        self._special = special
        self._eos = eos
        self._roles_written: dict[str, bool] = {}
        self._form = _Form()
        self._form = self._first_form([{}, {"in_parts": True}], [QUESTION, ANSWER], _SAID)
        call_forms = [
            {"numbers_calls": ids, "arguments_as_text": text} for ids in (False, True) for text in (False, True)
        ]
        self._form = self._first_form(call_forms, [QUESTION, calling("Wick"), _RESULT], "Wick", TOOLS)
        self._form = self._first_form([{}, {"thought_as_part": True}], _THOUGHTFUL, THOUGHT)

    def render(self, messages: Sequence[Message], tools: list[Any] | None, **variables: object) -> Rendered:
        return self._template.render(self._form.of(messages), {**self._variables, "tools": tools, **variables})

    def prompt(self, messages: Sequence[Message], tools: list[Any] | None) -> str:
        """The text after which a model gives its reply."""
        cue = self.cue(messages, len(messages))
        return self.render(messages, tools, add_generation_prompt=True).text + ("" if cue.is_written else cue.text)

    # ---- Trying it out

    def _try(self, messages: Sequence[Message], tools: list[Any] | None = None, **variables: object) -> Rendered:
        """Nothing, if the template refuses."""
        try:
            return self.render(messages, tools, **variables)
        except Runaway as reason:
            raise InputError(f"{reason}, for a few words. Mend it, or set data.chat_template to another.") from None
        except Malformed:
            return Rendered("", {})

    def _first_form(
        self, changes: Sequence[Mapping[str, bool]], messages: Sequence[Message], word: str, tools: Any = None
    ) -> _Form:
        """In which the template writes a word of the messages, and not by printing Python's dict of it."""
        usual = self._form
        for change in changes:
            self._form = usual._replace(**change)
            text = self._try(messages, tools).text
            if word in text and f"': '{word}'" not in text:
                return self._form
        return usual

    # ---- Messages

    def writes(self, role: str) -> bool:
        """Most templates pass over a role that they do not know, without a word."""
        if role not in self._roles_written:
            own = _RESULT | {"role": role}
            tries = ([own, QUESTION], [QUESTION, calling("Wick"), own], [QUESTION, ANSWER, own])
            self._roles_written[role] = any(own["content"] in self._try(messages).text for messages in tries)
        return self._roles_written[role]

    def knows(self, role: str) -> bool:
        """Some templates write any role as it comes, though their model has never met it."""
        return role in self._template.source

    @cached_property
    def lists_tools(self) -> bool:
        return "sound" in self._try([QUESTION, ANSWER], TOOLS).text

    @cached_property
    def takes_one_call_a_turn(self) -> bool:
        one, two = (self._try([QUESTION, calling(*places)], TOOLS).text for places in (["Wick"], ["Wick", "Oban"]))
        return "Wick" in one and not ("Wick" in two and "Oban" in two)

    # ---- Reasoning

    @cached_property
    def reads_thoughts(self) -> bool:
        """Whether it writes the last reply's `reasoning`."""
        return any(THOUGHT in self._try(_THOUGHTFUL, **switch).text for switch in _THINKING_SWITCHES)

    @property
    def has_think_tags(self) -> bool:
        """Its model thinks within tags, even if the template only opens them or cuts them out."""
        return THINK in self._template.source or END_THINK in self._template.source

    @cached_property
    def thought_before_calls(self) -> str | None:
        """How it writes THOUGHT before a call. Gemma 4's first templates write none before any other reply."""
        texts = []
        for reply in (calling("Wick"), calling("Wick") | {"reasoning": THOUGHT}):
            rendered = self._try([QUESTION, reply], TOOLS)
            texts.append("".join(rendered.text[slice(*span)] for span in spans_of(rendered, 1)))
        plain, thoughtful = texts
        header = shared_start(plain, thoughtful)
        added = thoughtful[header:].removesuffix(plain[header:])
        return added if THOUGHT in added and "Wick" not in added else None

    @property
    def has_place_for_thoughts(self) -> bool:
        return self.has_think_tags or self.reads_thoughts or self.thought_before_calls is not None

    @cached_property
    def thinking_switch(self) -> dict[str, object]:
        """The variables with which the prompt lets the model think."""
        for switch in _THINKING_SWITCHES:
            prompt = self._try([QUESTION], add_generation_prompt=True, **switch).text
            replies = (ANSWER, calling("Wick"))
            texts = [self._try([QUESTION, reply | {"reasoning": THOUGHT}], **switch).text for reply in replies]
            if leaves_thought_open(prompt) or any(THOUGHT in text and text.startswith(prompt) for text in texts):
                return switch
        return {}

    # ---- Beginning and ending a reply

    def _find_cue(self, before: Sequence[Message], tools: list[Any] | None) -> _Cue:
        plain = self._try(before, tools).text
        cued = self._try(before, tools, add_generation_prompt=True).text
        if cue := cued[shared_start(plain, cued) :]:
            return _Cue(cue, is_written=True)
        if "add_generation_prompt" in self._template.source:  # It means to have none here.
            return _Cue("", is_written=True)
        rendered = self._try([*before, ANSWER], tools)
        pieces = rendered.pieces.get(len(before), [])
        opening = "".join(rendered.text[start:stop] for start, stop, _ in pieces).partition(_SAID)[0]
        cue = opening.rstrip(" ")
        return _Cue(cue, is_written=plain.endswith(cue))

    @cached_property
    def _cue_after_question(self) -> _Cue:
        return self._find_cue([QUESTION], None)

    @cached_property
    def _cue_after_result(self) -> _Cue:
        return self._find_cue([QUESTION, calling("Wick"), _RESULT], TOOLS)

    def cue(self, messages: Sequence[Message], number: int) -> _Cue:
        """What a prompt ends with, before that reply."""
        follows_a_result = number > 0 and messages[number - 1]["role"] == "tool"
        return self._cue_after_result if follows_a_result else self._cue_after_question

    def special_at_end(self, text: str) -> str | None:
        tail = text.rstrip()[-200:]
        return next((match[0] for match in self._special.finditer(tail) if match.end() == len(tail)), None)

    def _own_stop(self, reply: Message, tools: list[Any] | None) -> str | None:
        """The special token that ends a last reply."""
        rendered = self._try([QUESTION, reply], tools)
        spans = spans_of(rendered, 1)
        if not spans:
            return self.special_at_end(rendered.text)
        return self.special_at_end(rendered.text[slice(*spans[-1])]) or self._special_after(rendered)

    def _special_after(self, rendered: Rendered) -> str | None:
        spans = spans_of(rendered, 1)
        match = self._special.match(rendered.text[spans[-1].stop :].lstrip()) if spans else None
        return match[0] if match else None

    @cached_property
    def ends_its_turns(self) -> bool:
        """If not, as in GLM's, the model stops by writing the first token of the next turn."""
        return self._own_stop(ANSWER, None) is not None

    @cached_property
    def end_of_turn(self) -> str:
        """The token with which the model stops. Where the template has none, it learns the EOS."""
        return self._own_stop(ANSWER, None) or self._special_after(self._try([QUESTION, ANSWER, QUESTION])) or self._eos

    @cached_property
    def _end_of_call(self) -> str:
        call = calling("Wick")
        own = self._own_stop(call, TOOLS) if self.ends_its_turns else None
        return own or self._special_after(self._try([QUESTION, call, _RESULT], TOOLS)) or self.end_of_turn

    def stop(self, reply: Message) -> str:
        return self._end_of_call if "tool_calls" in reply else self.end_of_turn
