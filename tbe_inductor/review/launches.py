"""Which kernels the ops of one step launch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..launch import PendingGradient, by_launch, reading_variant
from ..meta import Batch
from ..ops import held, library, stock
from ..ops.owners import decode_dtypes
from ..optim.engine import Engine
from ..rules import GRADIENT
from ..spec import Spec
from ..templates import Inputs, RowType, Variant, render


class Launches:
    """Stands in for the ops that launch a kernel on tables."""

    def __init__(self, backend: str, engines: Sequence[Engine]) -> None:
        self.backend, self.engines = backend, engines  # a table is trained by the first that has it
        self._weights: dict[Spec, Sequence[Tensor]] = {}
        self._held: list[PendingGradient] = []  # whose tables are the ids of their weights
        self.fused: dict[Spec, Iterator[str | None]] = {}  # the texts of the running graph's lookups
        self._immediate: list[tuple[str, str]] = []

    def stand_in(self, op: Any, *args: Any) -> Any:
        """Notes a call of `op`, and returns made-up results of the right shapes."""
        return self.OPS[op](self, *(args if op is stock.pack else library.parse(args)))

    def texts(self) -> Iterator[tuple[str, str]]:
        """Updates come last: each optimizer launches one for all its lookups."""
        yield from self._immediate
        waiting = {table for gradient in self._held for table in gradient.tables}
        for engine in self.engines:
            row_types, sweeps = engine.kernels(self.backend)
            own, waiting = waiting & row_types.keys(), waiting - row_types.keys()
            found = [g._replace(tables=tuple(t if t in own else None for t in g.tables)) for g in self._held]
            for gradients in by_launch([own for own in found if any(own.tables)], lambda grad: grad.device):
                due = [row_types[table] for gradient in gradients for table in gradient.tables if table]
                yield "update", self._updating(gradients, due)
            yield from (("sweep", render(sweep)) for sweep in sweeps if own)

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
        pairs = zip(self._weights[spec], decode_dtypes(dtypes), strict=True)
        self._held.append(PendingGradient(spec, batch, grad, tuple(id(w) if dtype else None for w, dtype in pairs)))
        return [
            grad.new_zeros((), dtype=dtype).expand(t.rows, t.dim) for t, dtype in library.trained_tables(spec, dtypes)
        ]

    def _pack(self, *args: Any) -> list[Tensor]:
        return [tensor.zero_() for tensor in stock.fake_pack(*args)]

    OPS: ClassVar[dict[Any, Callable[..., Any]]] = {
        library.lookup: _lookup,
        library.prefetch: _prefetch,
        library.weight_grad: _weight_grad,
        library.table_grads: _table_grads,
        held.table_grads: _held_table_grads,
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
