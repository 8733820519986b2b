"""Makes all the writes of a step, or none.

Python raises KeyboardInterrupt between any two of its instructions, but never inside a C function. So all that can
fail comes first, and leaves a list of C calls, which one more C call goes through. Triton's launches are Python, and
SIGINT has to wait for them.
"""

import _signal  # type: ignore[import-not-found]  # `signal` takes microseconds to try each handler as an enum
import array
import collections
import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..errors import UsageError
from ..launch import Launcher
from ..spec import Spec
from ..templates import BoundsErrors, Source
from . import bounds, cache, loader
from .launcher import EagerLauncher, launcher_for

_call = operator.methodcaller("__call__")
_thread = threading.local()


class _DeferringLauncher(EagerLauncher):
    def run(self, source: Source, arguments: Mapping[str, Any], written: Sequence[Tensor], **options: Any) -> Any:
        if source.op not in ("update", "sweep"):  # it only prepares their batch
            return super().run(source, arguments, written, **options)
        _thread.calls.append(functools.partial(loader.load(source), *map(arguments.__getitem__, source.parameters)))
        return None


_deferring = _DeferringLauncher("cpp", torch.device("cpu"))


def committing_launcher(device: torch.device) -> Launcher:
    """For a plan that `Commit.launch` runs."""
    launcher = launcher_for(device)
    return _deferring if launcher.backend == "cpp" else launcher


class Commit:
    def __init__(self) -> None:
        self.calls: list[Callable[[], Any]] = []  # of C functions, unless `has_python`
        self.afterwards: list[Callable[[], Any]] = []  # what a step is whole without
        self.has_python = False
        self.changed: list[Tensor] = []  # the tables
        self.caches: dict[cache.RowCache, Tensor] = {}
        self._specs: list[Sequence[Spec]] = []
        self._errors = array.array("q")  # a record for each of those

    def launch(self, launcher: Launcher, run: Callable[[], Any], specs: Sequence[Spec] = ()) -> None:
        """Adds the launches that `run` makes. With the `specs` of their lookups, it returns their bounds errors."""
        if launcher is _deferring:
            _thread.calls = self.calls
            run()
            del _thread.calls
            if specs:
                self._specs.append(specs)
                self.calls.append(functools.partial(self._errors.extend, bounds.of_thread.fields))
        elif specs and not bounds.is_asynchronous(launcher.device):
            self._specs.append(specs)
            self.calls.append(functools.partial(_note_errors, self._errors, run))
        else:
            self.calls.append(run)
        self.has_python |= launcher is not _deferring

    def apply(self) -> None:
        write = functools.partial(cache.in_turn, self.caches, self._write) if self.caches else self._write
        (uninterruptible(write) if self.has_python else write)()
        if self._errors.count(0) != len(self._errors):
            self._report()
        for call in self.afterwards:
            call()

    def _write(self) -> None:
        # A backward that saved the old rows must refuse.
        calls = [functools.partial(_compat.increment_versions, self.changed)]
        writes = collections.Counter(map(id, self.changed)) if self.caches else {}
        for own, weight in self.caches.items():
            own.follow(weight)
            version = 0 if weight.is_inference() else own.version + writes[id(weight)]
            calls.append(functools.partial(setattr, own, "version", version))
        at_once([*calls, *self.calls])

    def _report(self) -> None:
        """Ids that were good in the forward have been overwritten since, in a way that left their version alone."""
        if len(self._specs) == 1:
            bounds.report_backward(self._specs[0], self._errors)
            return
        size = len(bounds.NONE)
        for position, specs in enumerate(self._specs):
            found = BoundsErrors(*self._errors[position * size : (position + 1) * size])
            if found.bad_offsets or (found.bad_ids and any(spec.bounds_check == "error" for spec in specs)):
                raise UsageError(
                    f"The ids or offsets for the tables {[table.name for spec in specs for table in spec.tables]} "
                    "were overwritten between forward and backward. Those were not updated, but other tables were."
                )


def _note_errors(errors: "array.array[int]", run: Callable[[], Tensor]) -> None:
    errors.extend(run().tolist())


def at_once(calls: Iterable[Callable[[], Any]]) -> None:
    """No Python runs between the calls."""
    collections.deque(map(_call, calls), 0)


def assignment(objects: Iterable[Any], name: str, values: Iterable[Any]) -> Callable[[], Any]:
    """A C call that sets an attribute of each object. It can be made once."""
    return functools.partial(collections.deque, map(setattr, objects, itertools.repeat(name), values), 0)


def restoring(work: Callable[[], Any], restore: Callable[[], Any]) -> Any:
    """A `finally` block, or a context manager's exit, can itself be what is interrupted."""
    try:
        result = work()
        restore()
    except BaseException:
        restore()
        raise
    return result


def without_grad(function: Callable[..., Any], *args: Any) -> Any:
    if not torch.is_grad_enabled():
        return function(*args)

    def work() -> Any:
        _compat.set_grad_mode(False)
        return function(*args)

    return restoring(work, functools.partial(_compat.set_grad_mode, True))


def uninterruptible(function: Callable[..., Any]) -> Callable[..., Any]:
    """Puts Ctrl-C off until `function` has returned. A second one gets through, in case it hangs."""

    def call(*args: Any) -> Any:
        handler, caught = _signal.getsignal(_signal.SIGINT), list[int]()
        if not callable(handler) or threading.current_thread() is not threading.main_thread():
            return function(*args)

        def guarded() -> Any:
            _signal.signal(_signal.SIGINT, lambda number, at: handler(number, at) if caught else caught.append(number))
            return function(*args)

        result = restoring(guarded, functools.partial(_signal.signal, _signal.SIGINT, handler))
        if caught:
            handler(_signal.SIGINT, None)
        return result

    return call
