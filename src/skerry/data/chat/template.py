"""A chat template, which the `renderer` runs in a process of its own."""

import datetime
import json
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from skerry.data.chat.messages import Malformed, Message
from skerry.errors import InputError, RunError

_IDLE_SECONDS = 1.0
"""After this long without a request the process ends, so that a run does not keep it."""


class MessageText(NamedTuple):
    """Characters of the text that the template wrote for one message."""

    start: int
    stop: int
    is_generated: bool
    """It stood between `{% generation %}` and its end."""


class Rendered(NamedTuple):
    text: str
    pieces: dict[int, list[MessageText]]
    """By the message's number."""


class Runaway(Malformed):
    """A template has passed its limit of time, memory or output."""


class _Renderer:
    """For any thread. The process is started when it is needed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._requests = 0

    def ask(self, request: Mapping[str, object]) -> dict[str, Any]:
        line = json.dumps(request, default=str)
        with self._lock:
            process = self._process or self._start()
            assert process.stdin
            assert process.stdout
            self._requests += 1
            answer = ""
            try:
                with suppress(BrokenPipeError):
                    print(line, file=process.stdin, flush=True)
                answer = process.stdout.readline()
            finally:
                if not answer:  # After an interrupt too, or the next request would get this one's answer.
                    self._end(process)
        if process.returncode == -signal.SIGPROF:
            return {"runaway": "runs for seconds without an end"}
        if not answer:
            raise RunError(f"the process that renders the chat template has ended, with status {process.returncode}.")
        return json.loads(answer)

    def _start(self) -> subprocess.Popen[str]:
        # In a session of its own, it does not get the Ctrl-C that tells a run to save and stop.
        command = [sys.executable, "-P", str(Path(__file__).with_name("renderer.py"))]
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
        self._process = process
        threading.Thread(target=self._end_when_idle, args=(process,), daemon=True, name="skerry-renderer").start()
        return process

    def _end(self, process: subprocess.Popen[str]) -> None:
        self._process = None
        process.kill()
        with suppress(BrokenPipeError), process:  # It closes the pipes, and waits.
            pass

    def _end_when_idle(self, process: subprocess.Popen[str]) -> None:
        seen = -1
        while True:
            with self._lock:
                if self._process is not process:
                    return
                if self._requests == seen:
                    return self._end(process)
                seen = self._requests
            time.sleep(_IDLE_SECONDS)


_RENDERER = _Renderer()


class Template(NamedTuple):
    source: str
    today: datetime.date

    def render(self, messages: Sequence[Message], variables: Mapping[str, object]) -> Rendered:
        """Raises Malformed."""
        variables = {**variables, "messages": messages}
        answer = _RENDERER.ask({"source": self.source, "date": self.today.isoformat(), "variables": variables})
        if "invalid" in answer:
            raise InputError(
                f"the chat template is not valid Jinja, {answer['invalid']} "
                "Mend it, or set data.chat_template to another."
            )
        if "runaway" in answer:
            raise Runaway(f"the chat template {answer['runaway']}")
        if "refusal" in answer:
            raise Malformed(f"the chat template refuses it ({answer['refusal']})")
        pieces: dict[int, list[MessageText]] = {}
        for number, *piece in answer["pieces"]:
            pieces.setdefault(number, []).append(MessageText(*piece))
        return Rendered(answer["text"], pieces)
