"""The server's side of deltas."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ConfigError
from ..modules.keyed_table import Keyed
from ..modules.placement import PlacedTable
from ..runtime.commit import uninterruptible
from ..serving import formats
from ..serving.table import QuantizedTable
from .contents import contents_of, unwrapped
from .envelope import Position, Rows, opened, refusal

_PLACE = "_tbe_place"
_lock = threading.Lock()
Write = Callable[[], Any]


def apply_delta(model: nn.Module, delta: Mapping[str, Tensor], *, grace: float = 0.5) -> bool:
    """Brings a float or quantised copy of a model up to date, in place. Returns False for a delta that it has had.

    A delta that is damaged, does not fit, or is not the next of the model's stream raises a `CheckpointError`, and
    changes nothing. A full one needs none before it, and moves the model to its stream.

    Args:
        delta: What `DeltaStream.next()` returned.
        grace: The seconds for which a removed id's row goes to no other id, so that lookups on other threads can
            finish with it. The call waits only if a table has no other room.
    """
    if isinstance(grace, bool) or not isinstance(grace, int | float) or not 0 <= grace < float("inf"):
        raise ConfigError(f"grace must be a number of seconds, 0 or more, not {grace!r}.")
    model = unwrapped(model)
    position, tables, others = opened(delta)
    with _lock, torch.inference_mode():  # the only mode that can write to a tensor that was loaded in it
        if not _is_due(position, vars(model).get(_PLACE, _Place)):
            return False
        uninterruptible(_commit)(model, position, _writes(model, tables, others, bool(position.is_full), grace))
    return True


def _is_due(position: Position, place: Any) -> bool:
    advice, last = "or start again from the stream's next(full=True)", place.last
    if position.number <= place.had.get(position.stream, -1):
        return False
    if last is not None and last[0] == position.stream:
        if position.number > last[1] + 1 and not position.is_full:
            raise refusal(
                f"it is number {position.number}, and the model needs {last[1] + 1}. Apply that first, {advice}"
            )
        return True
    if not position.is_full:
        had = "has had no delta since it was made or loaded" if last is None else "follows another stream"
        raise refusal(f"the model {had}. Apply this stream's deltas from the first, {advice}")
    return True


def _commit(model: nn.Module, position: Position, writes: list[Write]) -> None:
    if _PLACE not in vars(model):
        vars(model)[_PLACE] = _Place()
        for module in model.modules():
            module.register_load_state_dict_post_hook(vars(model)[_PLACE])
    place = vars(model)[_PLACE]
    place.last = None  # if a write fails all the same, only a full delta can follow
    for write in writes:
        write()
    place.last, place.had = (position.stream, position.number), {**place.had, position.stream: position.number}


class _Place:
    """A model's last delta, which loading a state dict makes it forget. Pickles name this class."""

    last: tuple[int, int] | None = None
    had: Mapping[int, int] = {}  # the last number of each stream, so that a late copy of an old one changes nothing

    def __call__(self, *_: object) -> None:
        self.last, self.had = None, {}


def _writes(
    model: nn.Module, tables: Mapping[str, Rows], others: Mapping[str, Tensor], is_full: bool, grace: float
) -> list[Write]:
    """Does all that can fail."""
    own, writes = contents_of(model), list[Write]()
    for kind, given, held in (("tables", tables, own.tables), ("tensors", others, own.others)):
        if odd := sorted(given.keys() ^ held.keys() if is_full else given.keys() - held.keys()):
            raise refusal(
                f"only one of it and the model has the {kind} {odd}. Give a copy of the model that it is from"
            )
    for name, rows in tables.items():
        table = own.tables[name]
        size, dim = table.spec[1:3] if isinstance(table, QuantizedTable) else table.weight.shape
        shapes = [(int(rows.size), rows.values.shape[1]), (0 if isinstance(table, Keyed) else size, dim)]
        if shapes[0] != shapes[1]:
            texts = [f"{size} rows of width {dim}" if size else f"keys and width {dim}" for size, dim in shapes]
            raise refusal(f"its table {name!r} has {texts[0]}, and the model's has {texts[1]}")
        writes.append(
            _exchange(name, table, rows, is_full, grace) if isinstance(table, Keyed) else _overwrite(table, rows)
        )
        if name in own.tied:
            writes.append(functools.partial(_put, own.tied[name], rows.ids, rows.values))
    for name, tensor in others.items():
        writes += _copy(name, own.others[name], tensor)
    return writes


def _copy(name: str, target: Tensor, tensor: Tensor) -> list[Write]:
    if tensor.shape != target.shape:
        raise refusal(f"its {name!r} has shape {tuple(tensor.shape)}, and the model's {tuple(target.shape)}")
    if not torch.can_cast(tensor.dtype, target.dtype):
        raise refusal(f"its {name!r} is {tensor.dtype}, which the model's {target.dtype} cannot hold")
    if not any(size > 1 and not stride for size, stride in zip(target.shape, target.stride(), strict=True)):
        return [functools.partial(target.copy_, tensor)]
    if not target.equal(tensor.to(target)):
        raise refusal(f"the model's {name!r} is expanded, so it cannot be written to. Make it contiguous()")
    return []


def _overwrite(table: Any, rows: Rows) -> Write:
    if isinstance(table, QuantizedTable):
        stored = table.stored_rows(rows.ids.to(table.weight.device))
        kept = (stored < len(table.weight)).cpu()
        ids, values = (rows.ids, rows.values) if kept.all() else (rows.ids[kept], rows.values[kept])
        return functools.partial(table.overwrite, stored[kept], _encoded(table, ids, values))

    def write() -> None:
        if isinstance(table, PlacedTable):
            table.write_back(empty=True)
        _put(table.weight, rows.ids, rows.values)

    return write


def _exchange(name: str, table: Keyed, rows: Rows, is_full: bool, grace: float) -> Write:
    if table.training and not isinstance(table, QuantizedTable):
        raise refusal(f"table {name!r} is in train() mode, where it admits ids of its own. Call eval() on the copy")
    index = table.id_index()
    removed, is_known = rows.removed, index.find(rows.ids) >= 0
    if is_full:
        held = index.ids[index.taken()].cpu()
        removed = held[~torch.isin(held, rows.ids.cpu())]
    count = index.header.live - int((index.find(removed) >= 0).sum()) + int((~is_known).sum())
    if count > len(table.weight):
        raise refusal(f"table {name!r} would hold {count} ids, and has room for {len(table.weight)}. Give it more rows")
    values = _encoded(table, rows.ids, rows.values) if isinstance(table, QuantizedTable) else rows.values
    return functools.partial(table.exchange_rows, removed, rows.ids, values, grace)


def _encoded(table: QuantizedTable, ids: Tensor, values: Tensor) -> Tensor:
    """On the table's device, as `quantize` would."""
    encoded = table.weight.new_empty(len(ids), table.spec.row_bytes)
    for part in table.chunks(len(ids)):
        floats = values[part].to(encoded.device, torch.float32)
        formats.check_range(table.spec, floats, ids[part])
        encoded[part] = formats.encode(table.spec, floats)
    return encoded


def _put(weight: Tensor, ids: Tensor, values: Tensor) -> None:
    weight[ids.to(weight.device)] = values.to(weight)
