"""All that differs between CPU, CUDA, ROCm and XPU."""

import ctypes
import functools
import logging
import math
import os
import platform
import re
import resource
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

import torch

from skerry.arithmetic import ceil_div, round_up
from skerry.config.compute import ComputeConfig, Precision
from skerry.errors import InputError
from skerry.kernels import build

log = logging.getLogger(__name__)
BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl", "xpu": "cpu:gloo,xpu:xccl"}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CPU_PRECISION = "SKERRY_TEST_CPU_PRECISION"
"""The variable with which a test has `auto` take one precision on any CPU, in the processes that it starts too."""
_VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
_SLAB = 1 << 30
_ALIGNMENT = 256
# The numbers of mallopt's parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_may_tune_allocator = True


def available(device: str) -> tuple[str, list[int]]:
    """torch's name for the kind in `compute.device`, and the indices to use. A CPU has none."""
    asked, _, named = device.partition(":")
    kind = "cuda" if asked == "rocm" else asked
    if kind == "auto":
        kind = next((k for k in ("cuda", "xpu") if torch.get_device_module(k).is_available()), "cpu")
    if kind == "cpu":
        return kind, []
    module = torch.get_device_module(kind)
    count = module.device_count() if module.is_available() else 0
    indices = [int(index) for index in named.split(",")] if named else list(range(count))
    if not count or max(indices) >= count:
        raise InputError(
            f"compute.device = {device!r}, but torch {torch.__version__} sees {count} such devices. "
            "Use auto or cpu, or run `skerry doctor`."
        )
    return kind, indices


def first_of(kind: str, indices: Sequence[int]) -> torch.device:
    """Of those that are `available`."""
    return torch.device(kind, indices[0]) if indices else torch.device("cpu")


@contextmanager
def as_a_guest(tune_allocator: bool) -> Iterator[None]:
    """In someone else's process, whose threads, random numbers and allocator should stay as they were."""
    global _may_tune_allocator
    threads = torch.get_num_threads()
    _may_tune_allocator = tune_allocator
    try:
        with torch.random.fork_rng([]), torch.enable_grad():
            yield
    finally:
        _may_tune_allocator = True
        torch.set_num_threads(threads)


def claim(compute: ComputeConfig, local_rank: int, local_size: int, rendezvous: Any = None) -> torch.device:
    """This rank's device, made current, with the host's threads and allocator set up for it."""
    kind, indices = available(compute.device)
    if compute.threads or "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(compute.threads or core_share(local_size, torch.get_num_threads()))
    if kind == "cpu":
        if _may_tune_allocator:
            _tune_allocator()
        return torch.device("cpu")
    if len(indices) == 1 and local_size > 1 and rendezvous is not None:
        # Slurm or a wrapper may show each rank only its own device.
        own = getattr(torch.get_device_module(kind).get_device_properties(indices[0]), "uuid", None)
        shown = [os.environ.get(name) for name in _VISIBLE_DEVICES]
        # The ranks that see the same one are numbered among themselves.
        local_rank = rendezvous.add(f"device/{socket.gethostname()}/{own}/{shown}", 1) - 1
    if local_rank >= len(indices):
        raise InputError(
            f"{local_size} ranks run on this machine, but compute.device = {compute.device!r} gives "
            f"{len(indices)}. Start one rank for each device."
        )
    device = torch.device(kind, indices[local_rank])
    torch.get_device_module(device).set_device(device)
    if is_nvidia(device) and _may_tune_allocator:
        _expand_segments()
    return device


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip  # torch calls ROCm's devices cuda too.


def is_ampere_or_later(device: torch.device) -> bool:
    """Those have bf16 units, and are what Triton's matmuls are made for."""
    return is_nvidia(device) and torch.cuda.get_device_capability(device) >= (8, 0)


def has_float8(device: torch.device) -> bool:
    if is_nvidia(device):
        return torch.cuda.get_device_capability(device) >= (8, 9)
    if device.type != "cuda":
        return False
    # ROCm's capabilities only look like CUDA's: an MI250 has 9.0, and no float8.
    return str(torch.cuda.get_device_properties(device).gcnArchName).startswith(("gfx94", "gfx95", "gfx12"))


def _expand_segments() -> None:
    """Lets the allocator grow its segments in place. With fixed ones, FSDP's buffers leave a third of them in gaps."""
    given = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF") or ""
    if "expandable_segments" not in given and "backend" not in given:
        # These settings replace the user's, so theirs are repeated.
        torch._C._accelerator_setAllocatorSettings(f"{given},expandable_segments:True".lstrip(","))


def core_share(local_size: int, of_at_most: float = math.inf) -> int:
    """A rank's share of the cores that the machine, the container's quota and the affinity mask allow."""
    import psutil

    total = psutil.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else total
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = file.read().split()
        total = min(total, ceil_div(int(quota), int(period)))
    return max(1, min(allowed, int(min(total, of_at_most)) // local_size))


def _tune_allocator() -> None:
    if os.path.exists("/sys/kernel/mm/transparent_hugepage"):  # torch reads this at its first allocation.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # glibc hands large blocks back to the kernel when they are freed, so each step would fault them in.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_ARENA_MAX, 1)  # Or each thread would keep the most that it ever held.
        if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
            try:
                build.arena().install(ctypes.c_size_t(memory_bytes(torch.device("cpu"))))
            except InputError as error:
                log.debug("Tensors stay with malloc, because %s.", error)


@functools.cache
def cpu_info() -> dict[str, str]:
    """The first processor's entry in /proc/cpuinfo; empty where there is none."""
    with suppress(OSError), open("/proc/cpuinfo") as file:
        lines = file.read(1 << 14).partition("\n\n")[0].splitlines()
        return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    return {}


def _cpu_flags() -> set[str]:
    return set(cpu_info().get("flags", "").split())


def fastest_precision(device: torch.device) -> Precision:
    """16 bits only where there are units for them: emulated, they are several times slower than fp32."""
    if device.type == "cpu":
        if imposed := os.environ.get(CPU_PRECISION):
            return cast(Precision, imposed)
        units = {"amx_bf16", "avx512_bf16"} & _cpu_flags()
        return "bf16" if units and torch.backends.cpu.get_cpu_capability() == "AVX512" else "fp32"
    if is_nvidia(device) and not is_ampere_or_later(device):
        has_tensor_cores = torch.cuda.get_device_capability(device) >= (7, 0)
        return "fp16" if has_tensor_cores else "fp32"
    return "bf16"


def precision_on(device: torch.device, compute: ComputeConfig) -> Precision:
    if compute.precision != "auto":
        return compute.precision
    return "bf16" if compute.float8 else fastest_precision(device)


def compute_dtype(compute: ComputeConfig, device: torch.device) -> torch.dtype:
    return DTYPES[precision_on(device, compute)]


def _amd_vectors() -> str | None:
    """The widest vectors of an AMD CPU, "AVX2" or "AVX512". None on any other."""
    widest = torch.backends.cpu.get_cpu_capability()
    return widest if cpu_info().get("vendor_id") == "AuthenticAMD" and widest in ("AVX2", "AVX512") else None


def wants_onednn(compute: ComputeConfig, device: torch.device) -> bool:
    """MKL leaves an AMD CPU's AVX-512 units idle. With AVX2 alone it is the faster library there too."""
    possible = device.type == "cpu" and torch.backends.mkldnn.is_available()
    if (compute.matmul != "auto" and device.type != "cpu") or (compute.matmul == "onednn" and not possible):
        raise InputError(f"compute.matmul = {compute.matmul!r} needs a CPU with that library. Use auto.")
    if compute.matmul == "auto":
        return possible and _amd_vectors() == "AVX512"
    return compute.matmul == "onednn"


def wants_kernels(compute: ComputeConfig, device: torch.device) -> bool:
    """Whether to use Skerry's own kernels, which are then built. They are tuned for AMD's cores."""
    asked = compute.matmul == "native"
    fp32 = compute_dtype(compute, device) == torch.float32
    if asked and not (fp32 and {"avx2", "fma"} <= _cpu_flags()):
        raise InputError("compute.matmul = 'native' needs fp32, on Linux and a CPU with AVX2. Use auto.")
    by_default = compute.matmul == "auto" and device.type == "cpu" and _amd_vectors() is not None
    if not (asked or by_default):
        return False
    try:
        build.vector_kernels()
    except InputError as error:
        if asked:
            raise InputError(f"{error}. Install g++, or set compute.matmul = 'auto'.") from None
        log.warning("This run is slower, because %s. Install g++, or set compute.matmul = 'blas'.", error)
        return False
    return True


def memory_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(torch.get_device_module(device).get_device_properties(device).total_memory)


def free_bytes(device: torch.device) -> int:
    """Of an accelerator, once the allocator has handed back what it holds and does not use."""
    module = torch.get_device_module(device)
    module.empty_cache()
    return int(module.mem_get_info(device)[0])


def is_out_of_memory(error: BaseException) -> bool:
    """The driver, cuBLAS, NCCL and the compiler allocate too, and each has an error of its own."""
    return isinstance(error, torch.OutOfMemoryError) or bool(re.search("out of memory|_ALLOC_FAILED", str(error)))


def reset_peak(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).reset_peak_memory_stats(device)


def peak_mib(device: torch.device) -> float:
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated(device) / 2**20
    with suppress(OSError), open("/proc/self/status") as lines:  # ru_maxrss inherits the parent's peak.
        for line in lines:
            if line.startswith("VmHWM"):
                return int(line.split()[1]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 1024)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


def host_buffer(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Host memory that `device` can copy to and from without blocking."""
    return torch.empty(shape, dtype=dtype, pin_memory=device.type != "cpu")


def sent_to(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """A copy of a tensor on the host, made without waiting for the device."""
    return host_buffer(tuple(tensor.shape), tensor.dtype, device).copy_(tensor).to(device, non_blocking=True)


def host_buffers(kinds: Sequence[tuple[tuple[int, ...], torch.dtype]], device: torch.device) -> list[torch.Tensor]:
    """Many, by shape and dtype. torch rounds pinned memory up to a power of two, so they share slabs of such a size."""
    if device.type == "cpu":
        return [torch.empty(shape, dtype=dtype) for shape, dtype in kinds]
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in kinds]
    spans = [round_up(size, _ALIGNMENT) for size in sizes]
    buffers = []
    free = torch.empty(0, dtype=torch.uint8)
    for number, (shape, dtype) in enumerate(kinds):
        if spans[number] > len(free):
            wanted = max(spans[number], min(_SLAB, sum(spans[number:])))
            free = host_buffer((1 << (wanted - 1).bit_length(),), torch.uint8, device)
        buffers.append(free[: sizes[number]].view(dtype).view(shape))
        free = free[spans[number] :]
    return buffers


class Fence:
    """A point in a device's queue of work. Any thread may wait for it."""

    def __init__(self, device: torch.device) -> None:
        self._event = None
        if device.type != "cpu":
            self._event = torch.get_device_module(device).Event()
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()


class LaterValue:
    """A device's scalar on its way to the host. Reading it waits only for the work queued before it."""

    def __init__(self, scalar: torch.Tensor) -> None:
        self._host = host_buffer((), scalar.dtype, scalar.device)
        self._host.copy_(scalar, non_blocking=True)
        self._arrived = Fence(scalar.device)

    def read(self) -> float:
        self._arrived.wait()
        return float(self._host.numpy())
