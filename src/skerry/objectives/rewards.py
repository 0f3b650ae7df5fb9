"""A run's rewards: reading their files, and having `reward_process` call them."""

import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import decode_source
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NamedTuple

from skerry.answers import Prompt
from skerry.config.objective import ObjectiveConfig, RewardName
from skerry.errors import InputError
from skerry.hashing import digest

log = logging.getLogger(__name__)
_LEAST_LOADING_SECONDS = 120
"""A reward's file may import much, however quick its calls are."""
_QUOTED_CHARACTERS = 80


class Reward(NamedTuple):
    label: str
    """Its name in the log."""
    name: RewardName
    source: str
    """Of its file."""
    weight: float

    @property
    def fingerprint(self) -> str:
        """It leaves out where the file is, and how its lines end."""
        code = f" (file {digest(self.source.rstrip())[:8]})" if self.name.file else ""
        pattern = f":{self.name.pattern}" if self.name.pattern else ""
        return f"{self.name.function}{pattern}{code}" + (f" x {self.weight:g}" if self.weight != 1 else "")


def _source_of(file: str) -> str:
    try:
        return decode_source(Path(file).read_bytes())
    except OSError as error:
        raise InputError(
            f"cannot read {os.path.abspath(file)}, which objective.rewards names: {error.strerror}."
        ) from None
    except (SyntaxError, UnicodeError):
        raise InputError(f"{file}, which objective.rewards names, is not in UTF-8. Save it as that.") from None


def rewards_of(config: ObjectiveConfig) -> list[Reward]:
    rewards: list[Reward] = []
    for given, weight in zip(config.rewards, config.reward_weights or [1.0] * len(config.rewards), strict=True):
        name = RewardName.of(given)
        name = name._replace(file=name.file and os.path.expanduser(name.file))
        namesakes = sum(own.name.function == name.function for own in rewards)
        label = f"{name.function} {namesakes + 1}" if namesakes else name.function
        rewards.append(Reward(label, name, _source_of(name.file) if name.file else "", weight))
    return rewards


def fingerprint_of(rewards: Sequence[Reward]) -> str:
    return ", ".join(sorted(reward.fingerprint for reward in rewards))


class Answered(NamedTuple):
    """A prompt with its answers."""

    prompt: Prompt
    texts: list[str]
    ids: list[list[int]]
    cut_off: list[bool]


@dataclass
class Verdicts:
    """What one reward has said of some answers."""

    scores: list[float | None] = field(default_factory=list)
    """None where it does not apply."""
    metrics: dict[str, float] = field(default_factory=dict)
    notes: dict[str, list[Any]] = field(default_factory=dict)


class _Failed(Exception):
    """Its message follows the reward's name."""


def _request(groups: Sequence[Answered], names: Iterable[str], state: Mapping[str, int]) -> dict[str, object]:
    """As in TRL, a completion is text if its prompt is, and else a list of messages."""
    prompts = [group.prompt for group in groups for _ in group.texts]
    texts = [text for group in groups for text in group.texts]
    arguments = {
        "prompts": [prompt.given for prompt in prompts],
        "completions": [
            text if isinstance(prompt.given, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ],
        "completion_ids": [ids for group in groups for ids in group.ids],
        "cut_off": [is_cut for group in groups for is_cut in group.cut_off],
    }
    columns = {name: [prompt.columns.get(name) for prompt in prompts] for name in names}
    return {"arguments": arguments, "columns": columns, "state": state}


def _quoted(prompt: Prompt) -> str:
    text = prompt.text
    return f"{prompt.place} ({text[:_QUOTED_CHARACTERS]!r}{'...' if len(text) > _QUOTED_CHARACTERS else ''})"


class Scorer:
    """For one thread. Its process is started when it is needed."""

    def __init__(self, rewards: Sequence[Reward], timeout: float) -> None:
        self._rewards = rewards
        self._timeout = timeout
        self._process: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._columns: dict[str, None] = {}
        """All that it has met. In JSON, a row may leave one out."""

    def load(self) -> Connection:
        """Raises InputError for a reward that cannot be called."""
        if self._process is None:
            own, theirs = Pipe()
            command = [sys.executable, "-P", "-m", "skerry.objectives.reward_process", str(theirs.fileno())]
            with theirs:  # In a session of its own, it does not get the Ctrl-C that tells a run to save and stop.
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
                )
            self._process = (process, own)
            for reward in self._rewards:
                try:
                    self._ask(reward, {}, max(self._timeout, _LEAST_LOADING_SECONDS))
                except _Failed as reason:
                    self.close()
                    raise InputError(f"the reward {reward.label} {reason}. Mend it, or objective.rewards.") from None
        return self._process[1]

    def _ask(self, reward: Reward, request: Mapping[str, object], timeout: float) -> dict[str, Any]:
        connection = self.load()
        started = time.monotonic()
        reply = None
        try:
            with suppress(EOFError, ConnectionError):
                sent = {"reward": [*reward.name, reward.source], "timeout": timeout, **request}
                connection.send_bytes(json.dumps(sent).encode())
                if connection.poll(timeout + 1):
                    reply = json.loads(connection.recv_bytes())
        finally:
            if reply is None:  # After an interrupt too, or the next request would get this one's reply.
                self.close()
        if reply is None and time.monotonic() - started < timeout:
            raise _Failed("ended its process")
        if reply is None:
            raise _Failed(f"did not return within objective.reward_timeout = {timeout:g} seconds")
        if "failure" in reply:
            raise _Failed(reply["failure"])
        return reply

    def _call(self, reward: Reward, groups: Sequence[Answered], state: Mapping[str, int]) -> Verdicts:
        return Verdicts(**self._ask(reward, _request(groups, self._columns, state), self._timeout))

    def _verdicts(self, reward: Reward, groups: Sequence[Answered], state: Mapping[str, int]) -> Verdicts:
        """After a failure it takes one row at a time, to find the one at fault."""
        try:
            return self._call(reward, groups, state)
        except _Failed as reason:
            first_failure = reason
        verdicts = Verdicts()
        for group in groups:
            try:
                verdicts.scores += self._call(reward, [group], state).scores
            except _Failed as reason:
                raise InputError(
                    f"the reward {reward.label} {reason}. The prompt was that of {_quoted(group.prompt)}. "
                    "Mend the reward and run the same command, or mend the row and add --data.allow_change true."
                ) from None
        log.warning("the reward %s %s. It then worked on each row alone.", reward.label, first_failure)
        return verdicts

    def score(self, groups: Sequence[Answered], step: int, steps: int) -> list[Verdicts]:
        """Each reward's. Raises InputError."""
        self._columns |= dict.fromkeys(name for group in groups for name in group.prompt.columns)
        state = {"global_step": step, "max_steps": steps}
        return [self._verdicts(reward, groups, state) if groups else Verdicts() for reward in self._rewards]

    def close(self) -> None:
        if self._process:
            process, connection = self._process
            self._process = None
            connection.close()
            with suppress(ProcessLookupError, PermissionError):  # With whatever a reward has started.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
