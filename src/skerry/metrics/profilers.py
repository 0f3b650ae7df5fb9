"""The profilers, each writing to the run's `profile` folder."""

import gc
import json
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from skerry.config import Config
from skerry.metrics import ranks, spans
from skerry.metrics.sections import Sections
from skerry.parallel.world import World


class Profilers:
    def __init__(self, config: Config, world: World, sections: Sections, say: Callable[[str], None]) -> None:
        self._config, self._world, self._sections, self._say = config.profile, world, sections, say
        self._on = bool(config.profile.changed()) and (world.rank == 0 or config.profile.all_ranks)
        self._folder = Path(config.run.dir) / "profile"
        self._stack = ExitStack()
        self._torch: Any = None
        self._tree = spans.Tree()

    def start(self) -> None:
        config, device = self._config, self._world.device
        if not self._on:
            return
        self._folder.mkdir(exist_ok=True)
        if config.torch:
            activities = [torch.profiler.ProfilerActivity.CPU]
            activities += [getattr(torch.profiler.ProfilerActivity, device.type.upper())] * (device.type != "cpu")
            cycle = {key: getattr(config, key) for key in ("wait", "warmup", "active", "repeat")}
            options = {
                key: getattr(config, key) for key in ("record_shapes", "with_stack", "with_flops", "with_modules")
            }
            profiler = torch.profiler.profile(
                activities=activities,
                schedule=torch.profiler.schedule(**cycle),
                on_trace_ready=self._write_trace,
                profile_memory=config.memory,
                **options,
            )
            self._torch = self._stack.enter_context(profiler)
        if config.pyinstrument:
            import pyinstrument

            sampler = pyinstrument.Profiler(async_mode="disabled")
            self._stack.callback(lambda: sampler.write_html(self._path("pyinstrument", ".html")))
            self._stack.enter_context(sampler)
        if config.snapshot_every and device.type != "cpu":
            torch.get_device_module(device).memory._record_memory_history(max_entries=100_000)

    def _path(self, name: str, suffix: str, folder: Path | None = None) -> Path:
        return (folder or self._folder) / f"{name}-rank-{self._world.rank}{suffix}"

    def _write_trace(self, profiler: Any) -> None:
        name = f"torch-step-{profiler.step_num}"
        profiler.export_chrome_trace(str(self._path(name, ".json")))
        order = "self_cpu_time_total" if self._world.device.type == "cpu" else "self_device_time_total"
        operators = profiler.key_averages(group_by_input_shape=self._config.record_shapes)
        self._path(name, ".txt").write_text(operators.table(sort_by=order, row_limit=60))

    def step(self, before: int, step: int) -> None:
        if not self._on:
            return
        if self._config.torch:
            self._torch.step()
        if (every := self._config.snapshot_every) and before // every < step // every:
            self._snapshot(step)
        self._write_spans()

    def _snapshot(self, step: int) -> None:
        device, folder = self._world.device, Path(self._config.snapshot_dir or self._folder)
        folder.mkdir(parents=True, exist_ok=True)
        if device.type != "cpu":
            path = self._path(f"memory-step-{step}", ".pickle", folder)
            return torch.get_device_module(device).memory._dump_snapshot(str(path))
        # A CPU has no allocator to ask, so the tensors that Python holds are listed.
        gc.unfreeze()
        with warnings.catch_warnings(action="ignore"):
            tensors = [t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter) and t.is_cpu]
        sizes = Counter[str]()
        for tensor in {tensor.untyped_storage(): tensor for tensor in tensors}.values():
            sizes[f"{tensor.dtype} {list(tensor.shape)}"] += tensor.untyped_storage().nbytes()
        snapshot = ranks.memory(device) | {"tensor_bytes": dict(sizes.most_common())}
        self._path(f"memory-step-{step}", ".json", folder).write_text(json.dumps(snapshot, indent=1))

    def _write_spans(self) -> None:
        if self._config.sections and self._folder.exists():
            taken = self._sections.take_spans()
            self._tree.add(taken)
            spans.append(self._path("sections", ".jsonl"), taken)

    def close(self) -> None:
        self._stack.close()
        if self._on and self._config.sections:
            self._write_spans()
            self._say(self._tree.text())
