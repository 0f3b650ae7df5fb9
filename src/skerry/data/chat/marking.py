"""A conversation as its template's text, with the characters that carry loss: each reply and its stop token."""

import datetime
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from skerry.config.load import read_text
from skerry.data.chat.dialect import ANSWER, END_THINK, QUESTION, THINK, THOUGHT, TOOLS, Dialect, Span, calling
from skerry.data.chat.formats import Conversation
from skerry.data.chat.messages import Malformed, Message, messages_of
from skerry.data.chat.omissions import lost_from_the_rest
from skerry.data.chat.replies import Marked, Replies
from skerry.data.chat.template import Template
from skerry.data.tokens.prepared import Doubt
from skerry.data.tokens.specials import Encoded, Specials, any_of
from skerry.data.tokens.tokenizer import Tokenizer, load_tokenizer
from skerry.data.tokens.tokenizer_files import Templates
from skerry.errors import InputError
from skerry.hashing import digest

USUAL_DATE = datetime.date(2026, 1, 1)
_TEMPLATE_ENDINGS = (".jinja", ".jinja2", ".j2", ".txt")
_MOST_DIALECTS = 64


def is_target(encoded: Encoded, targets: Sequence[Span]) -> np.ndarray:
    """For each token, whether it has a character that is a target. The first has nothing to be predicted from."""
    starts, stops = encoded.offsets.T
    end = int(stops.max(initial=0))
    spans = np.array([*targets, (end, end + 1)])  # The last one is past all tokens.
    following = spans[np.searchsorted(spans[:-1, 1], starts, side="right")]
    marks = stops > following[:, 0]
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


def _one_call_each(messages: Sequence[Message]) -> Iterator[tuple[int, Message]]:
    """Each call in a turn of its own, before its result. With each message comes the number of the one that it was."""
    number = 0
    while number < len(messages):
        message = messages[number]
        calls = message.get("tool_calls", [])
        if len(calls) < 2:
            yield number, message
            number += 1
            continue
        results = messages[number + 1 : number + 1 + len(calls)]
        if [result["role"] for result in results] != ["tool"] * len(calls):
            results = []
        by_id = {result.get("tool_call_id"): result for result in results}
        if results and by_id.keys() == {call.get("id", "") for call in calls} and len(by_id) == len(calls):
            results = [by_id[call["id"]] for call in calls]
        later = {"role": "assistant", "content": "", "weight": message.get("weight", 1)}
        for place, call in enumerate(calls):
            yield number, (later if place else message) | {"tool_calls": [call]}
            if results:
                yield number + 1 + place, results[place]
        number += 1 + len(results)


def _in_its_words(conversation: Conversation, dialect: Dialect) -> Conversation:
    """With the roles and the turns that the template has a place for."""
    messages = conversation.messages
    if not dialect.knows("developer"):
        messages = [own | {"role": "system"} if own["role"] == "developer" else own for own in messages]
    if any(len(own.get("tool_calls", [])) > 1 for own in messages) and dialect.takes_one_call_a_turn:
        sources, messages = map(list, zip(*_one_call_each(messages), strict=True))
        learnt = set(conversation.replies)
        conversation = replace(conversation, replies=[new for new, old in enumerate(sources) if old in learnt])
    return replace(conversation, messages=messages)


def _with_thoughts_apart(conversation: Conversation) -> tuple[Conversation, dict[int, str]]:
    """Moves what replies have within think tags to their `reasoning`. Also gives each as it was written."""
    messages = list(conversation.messages)
    inline = {}
    for number, message in enumerate(messages):
        if message["role"] == "assistant" and END_THINK in message["content"] and "reasoning" not in message:
            content = message["content"].lstrip().removeprefix(THINK)
            thought, _, answer = content.partition(END_THINK)
            if THINK in thought:  # The reply only speaks of the tags.
                continue
            inline[number] = content.removesuffix(answer.lstrip())
            reasoning = {"reasoning": thought.strip()} if thought.strip() else {}
            messages[number] = message | {"content": answer.lstrip()} | reasoning
    return replace(conversation, messages=messages), inline


class Chat:
    """A tokenizer's way with conversations. For one thread at a time, but for `specials`."""

    def __init__(self, tokenizer: Tokenizer, date: datetime.date | None) -> None:
        self.tokenizer = tokenizer
        self.specials = Specials(tokenizer)
        self._date = date or USUAL_DATE
        self.fingerprint = digest(tokenizer.templates, self._date.isoformat()) if tokenizer.templates else None
        self._named_tokens = {key: value for key, value in tokenizer.settings.items() if key.endswith("_token")}
        self._eos: str = self._named_tokens["eos_token"]
        self._dialects: dict[str, Dialect] = {}
        """By the template's name and options, as JSON."""

    @cached_property
    def _added(self) -> re.Pattern[str]:
        """Some tokenizers have the token that ends a turn as an added one, but not as a special one."""
        added = [token.content for token in self.tokenizer.backend.get_added_tokens_decoder().values()]
        return re.compile(any_of({self._eos, *filter(str.strip, added)}))

    def _dialect(self, options: Mapping[str, object], has_tools: bool = False) -> Dialect:
        templates = self.tokenizer.templates
        if not templates:
            raise InputError(
                "conversations need a chat template, and this tokenizer has none. Use an instruct model, or set "
                "data.chat_template to a Jinja file or to the Hub id of a model that has one."
            )
        wanted = ["tool_use", "default"] if has_tools else ["default"]
        name = next((name for name in wanted if name in templates), min(templates))
        key = json.dumps([name, options], sort_keys=True, default=str)
        if key not in self._dialects:
            if len(self._dialects) == _MOST_DIALECTS:  # Each row may have options of its own.
                del self._dialects[next(iter(self._dialects))]
            template = Template(templates[name], self._date)
            self._dialects[key] = Dialect(template, {**self._named_tokens, **options}, self._added, self._eos)
        return self._dialects[key]

    def marked(
        self, conversation: Conversation, on_all: bool, keeps_specials: bool, doubts: Counter[Doubt]
    ) -> list[Marked]:
        """Its examples. Raises Malformed. With `keeps_specials`, a spelling of a special token is that token."""
        if conversation.is_formatted or (conversation.is_completion and not self.tokenizer.templates):
            prompt, completion = self._escaped(conversation, keeps_specials, doubts).messages
            text, targets = self._end_to_end(prompt["content"], completion["content"])
            return [Marked(text, [Span(0, len(text))] if on_all else targets)]

        has_tools = bool(conversation.tools)
        dialect = self._dialect(conversation.options, has_tools)
        conversation = _in_its_words(conversation, dialect)
        inline: dict[int, str] = {}
        has_tags = any(END_THINK in message["content"] for message in conversation.messages)
        if has_tags and not on_all and dialect.has_place_for_thoughts:
            conversation, inline = _with_thoughts_apart(conversation)
        if any("reasoning" in conversation.messages[number] for number in conversation.replies):
            dialect = self._dialect(dialect.thinking_switch | conversation.options, has_tools)
        conversation = self._escaped(conversation, keeps_specials, doubts)
        if not keeps_specials:
            inline = {number: self._escaped_thought(written) for number, written in inline.items()}

        replies = Replies(conversation, dialect, inline)
        examples = [_all_but_bad_replies(conversation, replies)] if on_all else replies.examples()
        checked = set() if on_all else set(conversation.replies)
        others = [own.text for own in examples if own.text is not replies.whole.text]
        doubts.update(replies.lost | lost_from_the_rest(conversation, dialect, replies.whole, others, checked))
        doubts.update(_doubts_about(conversation))
        doubts["split"] += len(examples) > 1
        return [example for example in examples if example.targets]

    def _escaped(self, conversation: Conversation, keeps_specials: bool, doubts: Counter[Doubt]) -> Conversation:
        if keeps_specials:
            return conversation
        messages, tools = _each_text([conversation.messages, conversation.tools], self.specials.escaped)
        doubts["special"] += (messages, tools) != (conversation.messages, conversation.tools)
        return replace(conversation, messages=messages, tools=tools)

    def _escaped_thought(self, written: str) -> str:
        """Its tag is the template's own, and may be a special token."""
        thought, tag, gap = written.partition(END_THINK)
        return self.specials.escaped(thought) + tag + gap

    def _end_to_end(self, prompt: str, completion: str) -> Marked:
        spelled = self.tokenizer.backend.id_to_token
        if self.tokenizer.bos_id is not None:
            prompt = spelled(self.tokenizer.bos_id) + prompt
        text = prompt + completion + self._eos
        return Marked(text, [Span(len(prompt), len(text))])

    def before_reply(self, conversation: Conversation, keeps_specials: bool, doubts: Counter[Doubt]) -> str:
        """The text after which the model replies to a conversation. Raises Malformed."""
        conversation = self._escaped(conversation, keeps_specials, doubts)
        if conversation.is_formatted or (conversation.is_completion and not self.tokenizer.templates):
            bos_id = self.tokenizer.bos_id
            bos = "" if bos_id is None else self.tokenizer.backend.id_to_token(bos_id)
            return bos + conversation.messages[0]["content"].removeprefix(bos)
        dialect = self._dialect(conversation.options, bool(conversation.tools))
        return dialect.prompt(_in_its_words(conversation, dialect).messages, conversation.tools)

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The ids after which the model gives its reply."""
        try:
            own = [message for given in messages for message in messages_of(given)]
            text = self._dialect({}).prompt(_each_text(own, self.specials.escaped), None)
        except Malformed as reason:
            raise InputError(f"cannot make a prompt of this conversation: {reason}.") from None
        return self.specials.encode([text])[0].ids.tolist()

    def question(self, text: str) -> list[int]:
        """A prompt of one user's message. With no template it is the text alone, as in training."""
        if not self.tokenizer.templates:
            return self.tokenizer.prompt(text)
        return self.prompt([{"role": "user", "content": text}])

    @cached_property
    def end_of_turn(self) -> int:
        """The token that ends a reply."""
        spelled = self._dialect({}).end_of_turn if self.tokenizer.templates else self._eos
        return int(self.tokenizer.backend.token_to_id(spelled))

    def added_tokens(self) -> tuple[set[int], set[int]]:
        """Those beyond the ordinary vocabulary that the template writes, and those of them that a reply has."""
        added = {self.tokenizer.eos_id, *self.tokenizer.backend.get_added_tokens_decoder()}
        system = {"role": "system", "content": THOUGHT}
        result = {"role": "tool", "name": "sound", "content": THOUGHT}
        samples = [
            Conversation([QUESTION, ANSWER], [1], is_completion=True),
            Conversation([system, QUESTION, ANSWER | {"reasoning": THOUGHT}], [2]),
            Conversation([QUESTION, calling("Wick"), result, ANSWER], [1, 3], TOOLS),
        ]
        written: set[int] = set()
        learnt: set[int] = set()
        for sample in samples if self.tokenizer.templates else samples[:1]:
            with suppress(Malformed):  # Then no data has the like.
                for text, targets in self.marked(sample, on_all=False, keeps_specials=True, doubts=Counter()):
                    (encoded,) = self.specials.encode([text])
                    written.update(encoded.ids.tolist())
                    learnt.update(encoded.ids[is_target(encoded, targets)].tolist())
        return written & added, learnt & added


def _is_blank(message: Message) -> bool:
    """As when a table's cell was left empty."""
    has_more = "tool_calls" in message or "reasoning" in message
    return message["role"] in ("user", "assistant") and not message["content"].strip() and not has_more


def _doubts_about(conversation: Conversation) -> list[Doubt]:
    """Those that do not depend on the template."""
    weights = [message.get("weight", 1) for message in conversation.messages]
    holds = {
        "marked": any(weight <= 0 for weight in weights),
        "weights": any(0 < weight != 1 for weight in weights),
        "blank": any(map(_is_blank, conversation.messages)),
    }
    return [doubt for doubt, is_so in holds.items() if is_so]


def _all_but_bad_replies(conversation: Conversation, replies: Replies) -> Marked:
    text = replies.whole.text
    edges = [0]
    for number, message in enumerate(conversation.messages):
        if message.get("weight", 1) <= 0:
            reply = replies.find(replies.whole, number)
            if reply is None:
                raise Malformed(
                    f"its message {number + 1} is not to be learnt, and the chat template hides where it is"
                )
            edges += reply.span
    edges.append(len(text))
    return Marked(
        text, [Span(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]
    )
