"""Takes back what a forward pass does to a model, without copying its tables."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import dry_run, graphs, is_plain, leaves, own_buffers, own_parameters


class Undo(contextlib.ExitStack):
    """On exit restores the model's tensors and attributes, `inputs`, and the random generators.

    A tensor is copied only when `before` is told of an op that may change it.
    """

    def __init__(self, model: nn.Module, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        attributes = [value for module in model.modules() for value in vars(module).values()]
        buffers = [*model.buffers(), *(value for value in attributes if isinstance(value, Tensor))]
        tensors = [*model.parameters(), *buffers, *inputs]
        self._saved_buffers, self._unsaved = set(map(_memory, buffers)), set(map(_memory, tensors)) - {None}

        self.enter_context(torch.random.fork_rng(devices=sorted({t.device.index for t in tensors if t.is_cuda})))
        self.enter_context(dry_run.keeping_versions(tensors))
        for module in model.modules():
            for entries in (vars(module), own_parameters(module), own_buffers(module)):
                self.callback(entries.update, dict(entries))

    def before(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        # Batch norm does not declare that it writes to its running statistics.
        undeclared = set(map(_memory, args)) & self._saved_buffers if "_norm" in op.name() else set()
        for storage in {*map(_memory, leaves(graphs.written_by(op, args, kwargs))), *undeclared}:
            if storage is not None and storage in self._unsaved:
                self._unsaved.remove(storage)
                self.callback(storage.copy_, storage.clone())


def _memory(value: object) -> torch.UntypedStorage | None:
    has_one = isinstance(value, Tensor) and is_plain(value) and value.layout == torch.strided
    return value.untyped_storage() if has_one and not value.is_meta else None  # type: ignore[attr-defined]
