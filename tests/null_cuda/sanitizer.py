"""torch's stream sanitizer, which needs no values, with three things that it does not see by itself.

A view counts as all of its storage. A collective runs on NCCL's stream. And the host is one more stream, so that its
use of pinned memory can race with a copy.
"""

import ctypes
import itertools
import os
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch._subclasses import FakeTensor
from torch.cuda import _gpu_trace, _sanitizer
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

import skerry

HOST = -1
_SOURCE = Path(skerry.__file__).parent


def _described(access):
    frames = [frame for frame in access.stack_trace if Path(frame.filename).is_relative_to(_SOURCE)]
    place = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[-4:])
    return f"{access.operator} ({access.type}, on stream {access.stream}, at {place})"


class Sanitizer(_sanitizer.CUDASanitizerDispatchMode):
    def __init__(self):
        self.races = set()
        self.streams = set()
        self._lock = threading.RLock()  # torch's books are kept for one thread.
        self._collective = None
        # Pinned memory is handed out again with no word to the trace, so each allocation gets a number of its own.
        self._pinned = WeakIdKeyDictionary()
        self._numbers = itertools.count(1)
        _gpu_trace.register_callback_for_event_record(self._before_an_event)
        super().__init__()
        syncs = self.event_handler.syncs
        catch_up = syncs._state_wait_for_other

        def catch_up_alone(state, other):
            with self._lock:
                catch_up(state, other)

        syncs._state_wait_for_other = catch_up_alone

    def _places(self, values):
        places = set()
        for tensor in tree_leaves(values):
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta or not tensor.numel():
                continue
            storage = tensor.untyped_storage()
            if tensor.is_cuda and storage.data_ptr():
                places.add(storage.data_ptr())
            elif tensor.is_cpu and tensor.is_pinned():
                places.add(self._pinned.setdefault(storage, next(self._numbers)))
        return places

    def launch(self, stream, name, read, written):
        handler = self.event_handler
        names = {place: [] for place in read | written}
        with self._lock:
            for race in handler._handle_kernel_launch(stream, read - written, written, set(), name, names):
                self.races.add(f"{_described(race.current_access)} races with {_described(race.previous_access)}")
            self.streams.add(stream)
            if stream == HOST:  # All that is queued later comes after it.
                handler.syncs.all_streams_wait_for_stream(HOST)

    def _before_an_event(self, event, stream):
        """An asynchronous collective shows its stream by the event that marks its end."""
        if self._collective and stream != torch.cuda.current_stream().cuda_stream:
            self.launch(stream, *self._collective)
            self._collective = None

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # It comes back with its own shard.
        schema = function._schema
        only_looks = function.is_view or _sanitizer.FACTORY_FUNCTION_REGEX.match(schema.name)
        if only_looks or FakeTensor in types or schema.name in ("aten::record_stream", "aten::is_pinned"):
            return function(*args, **kwargs)

        given = list(_sanitizer.zip_arguments(schema, args, kwargs))
        read = self._places([value for _, value in given])
        written = self._places([value for own, value in given if own.alias_info and own.alias_info.is_write])
        on_device = any(getattr(value, "is_cuda", False) for value in tree_leaves((args, kwargs)))
        on_device |= torch.device(kwargs.get("device") or "cpu").type == "cuda"
        stream = torch.cuda.current_stream().cuda_stream if on_device else HOST

        if function.namespace == "c10d" and on_device:  # Its schema does not say that it fills its first argument.
            self._collective = (schema.name, read, self._places(args[0]))
            result = function(*args, **kwargs)
            if self._collective:
                self.launch(stream, *self._collective)
            self._collective = None
            return result

        self.launch(stream, schema.name, read, written)  # Before it runs, since a blocking copy then waits for it.
        result = function(*args, **kwargs)
        self.launch(stream, schema.name, set(), self._places(result) - read)
        return result


@contextmanager
def sanitized():
    """Other threads read the host's memory through NumPy."""
    sanitizer = Sanitizer()
    as_array = torch.Tensor.numpy

    def read_as_array(tensor, **options):
        sanitizer.launch(HOST, "numpy", sanitizer._places(tensor), set())
        return as_array(tensor, **options)

    null = ctypes.CDLL(os.environ["NULL_CUDA"])
    null.null_busy(True)
    try:
        with mock.patch.object(torch.Tensor, "numpy", read_as_array), sanitizer:
            yield sanitizer
    finally:
        null.null_busy(False)
