"""Which variants the ops of one step launch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import meta
from ..meta import Batch
from ..ops import library
from ..runtime.backward import Seats, Submission, connected, named_by
from ..runtime.ragged import concatenate
from ..runtime.update import Gradient, decode_kinds, encode_kinds
from ..spec import Spec
from ..templates import Inputs, Kind, Variant


class Launches:
    OPS = (library.lookup, library.weight_grad, library.table_grads, library.update)

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self._immediate: list[tuple[str, Variant]] = []
        self._submitted: list[tuple[Gradient, Mapping[Any, Seats]]] = []

    def stand_in(self, op: Any, *args: Any) -> Any:
        """Notes a call of `op`, and returns made-up results of the right shapes."""
        spec, batch, rest = Spec.parse(args[4]), Batch(*args[:4]), args[5:]
        if op is library.update:
            return self._submit(spec, batch, *rest)
        if op is library.table_grads:
            grad, kinds = rest
            self._immediate.append(("table_grads", self._updating([Gradient(spec, batch, grad, kinds)], grad.dtype)))
            tables = zip(spec.tables, decode_kinds(spec, kinds), strict=True)
            return [grad.new_zeros((), dtype=kind.dtype).expand(t.rows, t.dim) for t, kind in tables if kind]

        name, (weights, *trailing) = "lookup" if op is library.lookup else "weight_grad", rest
        kinds = [Kind.reading(table, weight.dtype) for table, weight in zip(spec.tables, weights, strict=True)]
        self._immediate.append(
            (name, Variant.of(name, [spec], kinds, Inputs.of(self.backend, batch, spec.output_dtype)))
        )
        if op is library.weight_grad:
            return torch.zeros_like(batch.indices, dtype=torch.float32)
        meta.check_tables(spec, weights, library.row_maps_of(trailing))
        meta.check_batch(spec, batch, weights[0].device)
        # Not zeros, which a model that normalises would turn into NaNs that its loss refuses.
        output = batch.indices.new_empty(meta.output_shape(spec, batch), dtype=torch.float32)
        return output.uniform_(0.01, 0.1).to(spec.output_dtype)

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

    def _submit(
        self, spec: Spec, batch: Batch, grad: Tensor, kinds: str, handle: Tensor, members: Tensor | None = None
    ) -> None:
        shares = named_by(int(handle))._shares(kinds, () if members is None else tuple(members.tolist()))
        self._submitted.append((Gradient(spec, batch, grad, kinds), shares))

    def _updating(self, gradients: Sequence[Gradient], dtype: torch.dtype) -> Variant:
        batch = gradients[0].batch if len(gradients) == 1 else concatenate([gradient.batch for gradient in gradients])
        kinds = [kind for gradient in gradients for kind in decode_kinds(gradient.spec, gradient.kinds) if kind]
        specs = [gradient.spec for gradient in gradients]
        return Variant.of("update", specs, kinds, Inputs.of(self.backend, batch, dtype))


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
