"""Clocks and gauges."""

import concurrent.futures
import contextlib
import ctypes
import datetime
import json
import multiprocessing
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

_WARM_UP = 3
_ROOT = Path(__file__).parents[1]


def seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronise = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    synchronise()
    start = time.perf_counter()
    work()
    synchronise()
    return time.perf_counter() - start


def race(
    entrants: Sequence[Callable[[], Callable[[], object]]], rounds: int, device: torch.device
) -> list[list[float]]:
    """Each entrant's seconds in each round, after a warm-up. Calling an entrant prepares its work, which is not timed.

    Each goes first in turn. It should draw a batch of its own: a repeated one would find its rows in the cache.
    """
    samples: list[list[float]] = [[] for _ in entrants]
    for number in range(_WARM_UP + rounds):
        for turn in range(number, number + len(entrants)):
            samples[turn % len(entrants)].append(seconds(entrants[turn % len(entrants)](), device))
    return [own[_WARM_UP:] for own in samples]


def milliseconds(samples: Sequence[float]) -> float:
    return 1e3 * statistics.median(samples)


def peak_bytes(work: Callable[[], object], device: torch.device) -> int | None:
    """How far memory rises during `work`; None where the system does not say."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or `work` could reuse freed pages unseen
        Path("/proc/self/clear_refs").write_text("5")
    except (AttributeError, OSError):
        return None
    before = _status("VmRSS")
    kept = work()
    peak = max(_status("VmHWM"), _status("VmRSS"))
    del kept
    return max(peak - before, 0)


def streaming_bandwidth(device: torch.device) -> float:
    """Bytes a second when reading 1 GiB in order."""
    data = torch.ones(2**28, device=device)
    return data.nbytes / statistics.median(seconds(data.sum, device) for _ in range(7))


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def with_caches_in(folder: str, module: str, *arguments: str) -> float:
    """The number that `python -m module` prints, when it keeps all that it compiles in `folder`."""
    caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"), folder)
    return float(subprocess.check_output([sys.executable, "-m", module, *arguments], env={**os.environ, **caches}))


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """What ran before would change the cost of allocating, and torch never releases the tables of a package."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def save(path: Path | None, device: torch.device, results: dict[str, Any]) -> None:
    if path:
        head = subprocess.run("git rev-parse --short HEAD", shell=True, cwd=_ROOT, capture_output=True, text=True)
        run = {"hardware": hardware(device), "torch": torch.__version__, "commit": head.stdout.strip()}
        path.write_text(json.dumps({**run, "date": str(datetime.date.today()), **results}, indent=1) + "\n")


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
