"""Each reply as the model will meet it: after the prompt that it gets in use, whole, and with a stop token.

Mostly a conversation's own text has all its replies so. Where it has not, as when a template keeps only the last
turn's reasoning, the conversation becomes several examples.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from skerry.data.chat.dialect import (
    END_THINK,
    THINK,
    THOUGHT,
    Dialect,
    Span,
    leaves_thought_open,
    shared_start,
    spans_of,
)
from skerry.data.chat.formats import Conversation
from skerry.data.chat.messages import Malformed, Message
from skerry.data.chat.omissions import Written, lost_from
from skerry.data.chat.template import Rendered, Runaway
from skerry.data.tokens.prepared import Doubt
from skerry.errors import InputError

_MOST_APART = 64
"""So many of a conversation's first replies may each get an example. With no limit its cost would be quadratic."""
_BLANK = re.compile(r"\s*")
_EMPTY_THOUGHT = re.compile(rf"\s*({THINK})?\s*{END_THINK}\s*")


class Marked(NamedTuple):
    text: str
    """For `Specials.encode`."""
    targets: list[Span]
    """In order."""


class _Reply(NamedTuple):
    """Where one lies in a rendered text."""

    span: Span
    """Without its header."""
    is_cued: bool
    """It follows all that a prompt ends with."""
    stops: bool


class Replies:
    """Of one conversation. `inline` has, by message, a thought as the file wrote it between tags and after them."""

    def __init__(self, conversation: Conversation, dialect: Dialect, inline: Mapping[int, str]) -> None:
        self._conversation = conversation
        self._messages = conversation.messages
        self._dialect = dialect
        self._inline = inline
        self.lost: set[Doubt] = set()
        """What the targets lack of the replies."""
        self.whole = self._with_last_stop(dialect.render(self._messages, conversation.tools))

    def _with_last_stop(self, rendered: Rendered) -> Rendered:
        last = len(self._messages) - 1
        if self._messages[last]["role"] != "assistant" or self._dialect.ends_its_turns:
            return rendered
        return rendered._replace(text=rendered.text + self._dialect.stop(self._messages[last]))

    def find(self, rendered: Rendered, number: int) -> _Reply | None:
        text = rendered.text
        spans = spans_of(rendered, number)
        if not spans:
            return None
        start, stop = spans[0]
        cue = self._dialect.cue(self._messages, number).text
        cued_at = text.find(cue, max(0, start - len(cue)), start + len(cue))
        start = cued_at + len(cue) if cued_at >= 0 else start + shared_start(cue, text[start:stop])

        token = self._dialect.stop(self._messages[number])
        own = text[start:stop].rstrip()
        following = _BLANK.match(text, stop)
        assert following
        if own.endswith(token):
            return _Reply(Span(start, start + len(own)), cued_at >= 0, stops=True)
        if text.startswith(token, following.end()):
            return _Reply(Span(start, following.end() + len(token)), cued_at >= 0, stops=True)
        return _Reply(Span(start, max(start, stop)), cued_at >= 0, stops=False)

    def _prompt(self, number: int) -> str | None:
        """None if the template has none for such a start, as when the assistant speaks first."""
        try:
            return self._dialect.prompt(self._messages[:number], self._conversation.tools)
        except Runaway:
            raise
        except Malformed:
            return None

    def _is_as_met(self, reply: _Reply | None, number: int) -> bool:
        if reply is None or not reply.is_cued or not reply.stops:
            return False
        text = self.whole.text
        start, stop = reply.span
        if leaves_thought_open(text[max(0, start - 2 * len(THINK)) : start]) and END_THINK not in text[start:stop]:
            return False
        return not lost_from(self._messages[number], Written(text[start:stop]))

    def examples(self) -> list[Marked]:
        numbers = self._conversation.replies
        found = {number: self.find(self.whole, number) for number in numbers}
        if all(self._is_as_met(reply, number) for number, reply in found.items()):
            # A template may also write what comes before a reply differently once that has followed.
            spans = [reply.span for reply in found.values() if reply]
            edges = {numbers[place]: spans[place] for place in (0, -1) if numbers}
            if all(self._prompt(number) in (None, self.whole.text[: span.start]) for number, span in edges.items()):
                return [Marked(self.whole.text, spans)]

        examples: list[Marked] = []
        for number in numbers[:_MOST_APART]:
            _add(examples, self._alone(number))
        rest = {number: reply.span for number in numbers[_MOST_APART:] if (reply := found[number])}
        for number, span in rest.items():
            self.lost |= lost_from(self._messages[number], Written(self.whole.text[slice(*span)]))
        if rest:
            _add(examples, Marked(self.whole.text, list(rest.values())))
        return examples

    def _as_last(self, number: int, message: Message) -> tuple[str, _Reply]:
        """The text up to a reply, with `message` in its place, and where that lies."""
        rendered = self._dialect.render([*self._messages[:number], message], self._conversation.tools)
        reply = self.find(rendered, number)
        if reply:
            return rendered.text, reply
        if not rendered.pieces:
            raise InputError(
                "this chat template writes the replies outside its loop over the messages, so they cannot be told "
                "from the rest. Set data.chat_template to another, or data.loss_on = 'all'."
            )
        if message["content"].strip():
            raise Malformed(f"the chat template has no turn of its own for its message {number + 1}, which is a reply")
        end = len(rendered.text)
        return rendered.text, _Reply(Span(end, end), is_cued=False, stops=False)

    def _alone(self, number: int) -> Marked:
        """An example with this reply as its only targets."""
        dialect = self._dialect
        message = self._messages[number]
        text, reply = self._as_last(number, message)
        said = text[slice(*reply.span)]
        prompt = self._prompt(number)
        is_thought_written = "reasoning" in message and Written(said).has(message["reasoning"])
        if prompt is None or (is_thought_written and not reply.is_cued):
            prompt = text[: reply.span.start]
        elif "reasoning" not in message and not reply.is_cued and dialect.reads_thoughts:
            # The prompt may have begun a thought, which the reply then has to end in the template's own way.
            thoughtful, other = self._as_last(number, message | {"reasoning": THOUGHT})
            if other.is_cued and THOUGHT in thoughtful[slice(*other.span)]:
                said = thoughtful[slice(*other.span)].replace(THOUGHT, "", 1)
        if not is_thought_written:
            said = self._with_thought(number, prompt, said)
        if not reply.stops:
            ends_otherwise = dialect.ends_its_turns and dialect.special_at_end(said)
            said = said.rstrip() if ends_otherwise else said + dialect.stop(message)
        self.lost |= lost_from(message, Written(said))
        own = prompt + said
        return Marked(text if text.startswith(own) else own, [Span(len(prompt), len(own))])

    def _with_thought(self, number: int, prompt: str, said: str) -> str:
        """For a template that does not write this reply's thought, though its model thinks."""
        thought = self._messages[number].get("reasoning")
        is_open = leaves_thought_open(prompt)
        if not thought:
            return f"\n{END_THINK}\n\n{said}" if is_open and END_THINK not in said else said
        if not self._dialect.has_think_tags:
            return (self._dialect.thought_before_calls or "").replace(THOUGHT, thought.strip(), 1) + said
        if prompt.rstrip().endswith(END_THINK):  # The row's own options have turned thinking off.
            return said
        written = self._inline.get(number) or f"\n{thought.strip()}\n{END_THINK}\n\n"
        empty = _EMPTY_THOUGHT.match(said)
        answer = said[empty.end() :] if empty else said
        if not is_open:
            return THINK + written + answer
        return (written.lstrip() if prompt[-1].isspace() else written) + answer


def _add(examples: list[Marked], new: Marked) -> None:
    """An example that begins with the one before it takes that one's place, and its targets."""
    if examples:
        text, targets = examples[-1]
        if new.text.startswith(text[: targets[-1].stop]) and new.targets[0].start >= targets[-1].stop:
            new = Marked(new.text, examples.pop().targets + new.targets)
    examples.append(new)
