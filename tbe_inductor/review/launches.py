"""Which variants the ops of one step launch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..meta import Batch
from ..ops import library, variants
from ..runtime.backward import Seats, Submission, connected, named_by
from ..runtime.ragged import concatenate
from ..runtime.update import Gradient, encode_kinds
from ..spec import Spec
from ..templates import Inputs, Variant


class Launches:
    """Stands in for the ops that launch a kernel."""

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self._immediate: list[tuple[str, Variant]] = []
        self._submitted: list[tuple[Gradient, Mapping[Any, Seats]]] = []

    def stand_in(self, op: Any, *args: Any) -> Any:
        """Notes a call of `op`, and returns made-up results of the right shapes."""
        return self.OPS[op](self, *library.parse(args))

    def variants(self) -> Iterator[tuple[str, Variant]]:
        """Updates come last: each optimizer launches one for each set of lookups that share tables."""
        yield from self._immediate
        by_optimizer: dict[Any, list[Submission]] = {}
        for gradient, shares in self._submitted:
            gradient = gradient._replace(kinds=_current_kinds(shares))
            for optimizer, seats in shares.items():
                by_optimizer.setdefault(optimizer, []).append(Submission(gradient, seats))
        for optimizer, submissions in by_optimizer.items():
            for group in connected(submissions):
                gradients = [submission.gradient for submission in group]
                dtypes = {gradient.grad.dtype for gradient in gradients}
                # Gradients that are kept for step(), or concatenated with those of another dtype, become float32.
                dtype = dtypes.pop() if len(dtypes) == 1 and optimizer._accumulator is None else torch.float32
                yield "update", self._updating(gradients, dtype)

    def _lookup(self, spec: Spec, batch: Batch, weights: Sequence[Tensor], *options: Any) -> Tensor:
        output = library.fake_lookup(spec, batch, weights, *options)
        self._note_reading("lookup", spec, batch, weights)
        # Not zeros, which a model that normalises would turn into NaNs that its loss refuses.
        return output.float().uniform_(0.01, 0.1).to(spec.output_dtype)

    def _prefetch(self, spec: Spec, batch: Batch, weights: Sequence[Tensor], *_: object) -> None:
        self._note_reading("prefetch", spec, batch, weights)

    def _weight_grad(self, spec: Spec, batch: Batch, weights: Sequence[Tensor], *_: object) -> Tensor:
        self._note_reading("weight_grad", spec, batch, weights)
        return torch.zeros_like(batch.indices, dtype=torch.float32)

    def _table_grads(self, spec: Spec, batch: Batch, grad: Tensor, kinds: str) -> list[Tensor]:
        self._immediate.append(("table_grads", self._updating([Gradient(spec, batch, grad, kinds)], grad.dtype)))
        tables = library.trained_tables(spec, kinds)
        return [grad.new_zeros((), dtype=dtype).expand(table.rows, table.dim) for table, dtype in tables]

    def _update(
        self, spec: Spec, batch: Batch, grad: Tensor, kinds: str, handle: Tensor, members: Tensor | None = None
    ) -> None:
        shares = named_by(int(handle))._shares(kinds, () if members is None else tuple(members.tolist()))
        self._submitted.append((Gradient(spec, batch, grad, kinds), shares))

    OPS: ClassVar[dict[Any, Callable[..., Any]]] = {
        library.lookup: _lookup,
        library.prefetch: _prefetch,
        library.weight_grad: _weight_grad,
        library.table_grads: _table_grads,
        library.update: _update,
    }

    def _note_reading(self, op: str, spec: Spec, batch: Batch, weights: Sequence[Tensor]) -> None:
        inputs = Inputs.of(self.backend, batch, spec.output_dtype)
        self._immediate.append((op, variants.reading(op, spec, (weight.dtype for weight in weights), inputs)))

    def _updating(self, gradients: Sequence[Gradient], dtype: torch.dtype) -> Variant:
        batch = gradients[0].batch if len(gradients) == 1 else concatenate([gradient.batch for gradient in gradients])
        calls = [(gradient.spec, gradient.kinds) for gradient in gradients]
        return variants.updating(calls, Inputs.of(self.backend, batch, dtype))


def _current_kinds(shares: Mapping[Any, Seats]) -> str:
    """A lookup names the rules of the last update, but a group's options or a table's dtype may have changed since."""
    shapes = {optimizer: [group.shape for group in optimizer._roster._settings()] for optimizer in shares}
    dtypes, keys = [], []
    for claims in zip(*shares.values(), strict=True):
        dtype, key = torch.float32, ""
        for seat in filter(None, claims):
            weight = seat.tables[0].weight
            dtype, key = weight.dtype, seat.optimizer._roster.rule(shapes[seat.optimizer][seat.group], weight).key
        dtypes.append(dtype)
        keys.append(key)
    return encode_kinds(dtypes, keys)
