"""Which kernels the ops of one step launch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..launch import PendingGradient, connected, reading_variant
from ..meta import Batch
from ..ops import held, library, stock, training
from ..ops.owners import decode_dtypes
from ..rules import GRADIENT
from ..runtime.backward_queue import named_by
from ..spec import Spec
from ..templates import Inputs, RowType, Variant, render


class Launches:
    """Stands in for the ops that launch a kernel on tables."""

    def __init__(self, backend: str, owners: Mapping[int, Any]) -> None:
        self.backend, self.owners = backend, owners  # of the tables, by the ids of their weights
        self._weights: dict[Spec, Sequence[Tensor]] = {}
        self._held: list[tuple[PendingGradient, list[Any]]] = []
        self.fused: dict[Spec, Iterator[str | None]] = {}  # the texts of the running graph's lookups
        self._immediate: list[tuple[str, str]] = []
        self._submitted: dict[Any, list[PendingGradient]] = {}

    def stand_in(self, op: Any, *args: Any) -> Any:
        """Notes a call of `op`, and returns made-up results of the right shapes."""
        return self.OPS[op](self, *(args if op in (training.submit, stock.pack) else library.parse(args)))

    def texts(self) -> Iterator[tuple[str, str]]:
        """Updates come last: each optimizer launches one for each set of lookups that share tables."""
        yield from self._immediate
        by_optimizer = dict(self._submitted)
        for gradient, owners in self._held:
            for tables in dict.fromkeys(owner.tables_of_optimizer for owner in owners if owner):
                numbers = tuple(o.number if o and o.tables_of_optimizer is tables else None for o in owners)
                by_optimizer[tables] = [*by_optimizer.get(tables, ()), gradient._replace(tables=numbers)]
        for tables, submitted in by_optimizer.items():
            row_types = tables.current_row_types()
            for gradients in connected(submitted):
                due = {number for gradient in gradients for number in gradient.tables if number is not None}
                yield "update", self._updating(gradients, [row_types[number] for number in due])
            yield from (("sweep", render(sweep)) for sweep in tables.current_sweeps(self.backend))

    def _lookup(self, spec: Spec, batch: Batch, weights: Sequence[Tensor], *options: Any) -> Tensor:
        output = library.fake_lookup(spec, batch, weights, *options)
        self._note_reading("lookup", spec, batch, weights)
        self._weights[spec] = weights
        # Not zeros, which a model that normalises would turn into NaNs that its loss refuses.
        return output.float().uniform_(0.01, 0.1).to(spec.output_dtype)

    def _prefetch(self, spec: Spec, batch: Batch, weights: Sequence[Tensor], *_: object) -> None:
        self._note_reading("prefetch", spec, batch, weights)

    def _weight_grad(self, spec: Spec, batch: Batch, weights: Sequence[Tensor], *_: object) -> Tensor:
        self._note_reading("weight_grad", spec, batch, weights)
        return torch.zeros_like(batch.indices, dtype=torch.float32)

    def _table_grads(self, spec: Spec, batch: Batch, grad: Tensor, dtypes: str) -> list[Tensor]:
        tables = library.trained_tables(spec, dtypes)
        row_types = [RowType(table.dim, dtype, GRADIENT) for table, dtype in tables]
        self._immediate.append(("table_grads", self._updating([PendingGradient(spec, batch, grad, ())], row_types)))
        return [grad.new_zeros((), dtype=dtype).expand(table.rows, table.dim) for table, dtype in tables]

    def _held_table_grads(self, spec: Spec, batch: Batch, grad: Tensor, dtypes: str, *_: object) -> list[Tensor]:
        owners = [self.owners.get(id(weight)) for weight in self._weights[spec]]
        pairs = zip(owners, decode_dtypes(dtypes), strict=True)
        self._held.append(
            (PendingGradient(spec, batch, grad, ()), [owner if dtype else None for owner, dtype in pairs])
        )
        return [
            grad.new_zeros((), dtype=dtype).expand(t.rows, t.dim) for t, dtype in library.trained_tables(spec, dtypes)
        ]

    def _submit(self, handle: Tensor, tables: object, after: object, *arguments: Any) -> None:
        for gradient in training.gradients_of(*arguments):
            self._submitted.setdefault(named_by(handle), []).append(gradient)

    def _pack(self, *args: Any) -> list[Tensor]:
        return [tensor.zero_() for tensor in stock.fake_pack(*args)]

    OPS: ClassVar[dict[Any, Callable[..., Any]]] = {
        library.lookup: _lookup,
        library.prefetch: _prefetch,
        library.weight_grad: _weight_grad,
        library.table_grads: _table_grads,
        held.table_grads: _held_table_grads,
        training.submit: _submit,
        stock.pack: _pack,
    }

    def _note_reading(self, op: str, spec: Spec, batch: Batch, weights: Sequence[Tensor]) -> None:
        inputs = Inputs.of(self.backend, batch, spec.output_dtype)
        fused = next(self.fused.get(spec, iter(())), None) if op == "lookup" else None
        self._immediate.append((op, fused or render(reading_variant(op, spec, [w.dtype for w in weights], inputs))))

    def _updating(self, gradients: Sequence[PendingGradient], row_types: Sequence[RowType]) -> str:
        dtypes, batches = {gradient.grad.dtype for gradient in gradients}, [gradient.batch for gradient in gradients]
        # Gradients that are concatenated with those of another dtype, become float32.
        inputs = Inputs.of(self.backend, batches[0], dtypes.pop() if len(dtypes) == 1 else torch.float32)
        if batches[1:]:
            inputs = inputs._replace(
                index_dtype=max((batch.indices.dtype for batch in batches), key=lambda dtype: dtype.itemsize),
                offset_dtype=torch.int64,
                weighted=any(batch.per_sample_weights is not None for batch in batches),
                variable_batch=True,
            )
        return render(Variant.of("update", [gradient.spec for gradient in gradients], row_types, inputs))
