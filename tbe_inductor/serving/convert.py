"""Makes a model's inference copy."""

import copy
import functools
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .. import _compat
from ..errors import ArgumentTypeError, ConfigError, ShapeError
from ..modules import EmbeddingBags, Embeddings
from ..modules.base import Lookup, check
from ..modules.keyed_table import Keyed, check_before_loading
from ..modules.stock import Stock
from ..ops import decoding
from ..spec import FLOAT_DTYPES, FORMATS, Keying, Spec, check_choice
from . import formats
from .keyed_rows import QuantizedKeyedTable
from .lookups import QuantizedEmbeddingBags, QuantizedEmbeddings, QuantizedLookup
from .references import replacements, tie_floats
from .sources import Source, by_weight, find_sources, float_lookups
from .stock import stand_in
from .table import Loss, QuantizedTable
from .whole import cache_stats, table_weights, update_rows

_MOST_ROUNDING = 0.25  # fp8 rounds a value within its range by a sixteenth at most


@torch.no_grad()
def quantize(
    module: nn.Module,
    dtype: str | Mapping[str, str],
    *,
    keep: Mapping[str, Tensor] | None = None,
    output_dtype: torch.dtype = torch.float32,
    placement: str | Mapping[str, str] | None = None,
    cache: float = 0.2,
    cache_policy: str = "lru",
    bounds_check: str | None = None,
) -> Any:
    """Returns a copy of `module` for inference, in eval mode, whose tables are quantised. It is called the same way.

    Dicts go by table name. Within a larger model that is the path of the table's module, or its own name if unique.

    Args:
        dtype: "fp32", "fp16", "fp8", "int8", "int4" or "int2", or a dict with one for every table.
        keep: A boolean mask over the rows of each table that is to be pruned. The other rows then read as zeros.
        output_dtype: float32, float16, bfloat16, or uint8 for 8-bit codes followed by a float32 scale and bias.
        placement: "device", "host" or "cached", or a dict of them. By default a table is placed as its original is.
        cache, cache_policy: As for `EmbeddingBags`. After pruning, `cache` is a fraction of the rest.
        bounds_check: As for `EmbeddingBags`. By default our modules keep their own, and stock tables raise.
    """
    sources = find_sources(module)
    for _, lookup in float_lookups(module):
        if type(lookup).forward not in (EmbeddingBags.forward, Embeddings.forward):
            raise ConfigError(
                f"{type(lookup).__name__} has a forward of its own, which the copy would lose. Make it a module that "
                "holds the lookup, not a subclass of it."
            )
    check(module)
    check_choice("output_dtype", output_dtype, (*FLOAT_DTYPES, torch.uint8))
    if bounds_check is not None:
        check_choice("bounds_check", bounds_check, ("error", "warn", "ignore"))
    dtypes = by_weight("dtype", dtype if isinstance(dtype, Mapping) else {s.name: dtype for s in sources}, sources)
    masks = by_weight("keep", {} if keep is None else keep, sources)
    everywhere = {source.name: placement for source in sources if placement is not None}
    placements = by_weight("placement", placement if isinstance(placement, Mapping) else everywhere, sources)
    for position, source in enumerate(sources):
        spec = source.spec.placed(placements.get(id(source.weight), source.spec.placement), cache, cache_policy)
        sources[position] = source._replace(spec=spec)
        if isinstance(source.module, Stock) and hasattr(source.module, "table"):
            raise ConfigError(f"Table {source.name!r} has an attribute 'table', which its copy needs. Rename it.")
        if id(source.weight) not in dtypes:
            raise ConfigError(f'dtype has no entry for table {source.name!r}. Give it one; "fp32" loses nothing.')
        check_choice(f"Table {source.name!r}: dtype", dtypes[id(source.weight)], tuple(FORMATS))
        if isinstance(source.module, Keyed) and (id(source.weight) in masks or spec.placement != "device"):
            raise ConfigError(
                f'Table {source.name!r} has keys, so it takes no keep= and needs placement="device". Its remove() '
                "drops ids."
            )
        if id(source.weight) in masks:
            _check_mask(source, masks[id(source.weight)])

    served = _copy_over(module, sources, _convert_all(sources, dtypes, masks), output_dtype, bounds_check)
    check_before_loading(served)
    return served


def _convert_all(sources: list[Source], dtypes: Mapping[int, str], masks: Mapping[int, Tensor]) -> list[QuantizedTable]:
    """A table for each source. Those that share a weight are converted once, and stay tied."""
    tables = []
    converted: dict[int, QuantizedTable] = {}
    total = sum({id(source.weight): source.weight.nbytes for source in sources}.values())
    with tqdm(total=total, desc="Quantising", unit="B", unit_scale=True, delay=2, leave=False) as progress:
        for source in sources:
            key = id(source.weight)
            spec = source.spec._replace(format=dtypes[key])
            if key in converted and isinstance(source.module, Keyed):  # modules share all of such a table
                tables.append(converted[key])
            elif key in converted:
                tables.append(converted[key].tied(spec))
            else:
                converted[key] = _convert(source._replace(spec=spec), masks.get(key), progress)
                tables.append(converted[key])
    return tables


def _copy_over(
    module: nn.Module,
    sources: list[Source],
    tables: list[QuantizedTable],
    output_dtype: torch.dtype,
    bounds_check: str | None,
) -> Any:
    """A copy of `module` that has `tables` in place of `sources`."""
    # deepcopy takes what its memo has for an object in place of a copy, so no float table is copied.
    memo: dict[int, Any] = {id(source.module): table for source, table in zip(sources, tables, strict=True)}
    memo.update(replacements(module, sources, tables))
    for _, lookup in float_lookups(module):
        memo[id(lookup)] = _over(lookup, memo, output_dtype, bounds_check)
    for source in sources:
        if isinstance(source.module, Stock):
            stand_in(source.module, memo[id(source.module)], output_dtype, bounds_check or "error", memo)
    served = copy.deepcopy(module, memo).eval()
    tie_floats(module, sources, tables, memo)
    for method in (table_weights, update_rows, cache_stats):
        if not hasattr(served, method.__name__):
            setattr(served, method.__name__, functools.partial(method, served))
    return served


def _check_mask(source: Source, mask: Tensor) -> None:
    name = f"keep[{source.name!r}]"
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise ArgumentTypeError(f"{name} must be a boolean tensor, not {getattr(mask, 'dtype', type(mask).__name__)}.")
    if mask.shape != (source.spec.rows,):
        raise ShapeError(
            f"{name} has shape {tuple(mask.shape)}, but needs one flag for each of {source.spec.rows} rows."
        )


def _blank(source: Source, keep: Tensor | None) -> QuantizedTable:
    if isinstance(source.module, Keyed):
        seed = 0 if source.weight.is_meta else source.module.id_index().header.seed
        return QuantizedKeyedTable(source.spec, source.device, seed)
    return QuantizedTable(source.spec, source.device, None if keep is None else keep.cumsum(0).mul_(keep).sub_(1))


def _convert(source: Source, keep: Tensor | None, progress: tqdm) -> QuantizedTable:
    weight, named = source.weight.detach(), source.spec._replace(name=source.name)
    index, table = None, _blank(source, keep)
    if weight.is_meta:
        return table
    if isinstance(source.module, Keyed):
        index = source.module.id_index()
        weight, keep = weight[: index.header.top], index.uses[: index.header.top] > 0
    stored, worst, errors, norms = 0, 0.0, 0.0, 0.0
    for part in table.chunks(len(weight)):
        ids, values = torch.arange(part.start, part.stop), weight[part].float()
        if keep is not None:
            ids, values = ids[keep[part].cpu()], values[keep[part].to(weight.device)]
        if len(ids):
            formats.check_range(named, values, ids if index is None else index.ids[ids])
            table.weight[stored : stored + len(ids)] = rows = formats.encode(named, values)
            error = decoding.decode(named, rows).sub_(values)
            stored, worst = stored + len(ids), max(worst, float(error.abs().max()))
            errors, norms = errors + float(error.norm()) ** 2, norms + float(values.norm()) ** 2
        progress.update(weight[part].nbytes)
    before, after = weight.nbytes, sum(buffer.nbytes for buffer in table.buffers())
    if index is not None and isinstance(table, Keyed):
        table.id_index().link(index.ids[index.taken()], torch.arange(stored, device=table.device))
        after = after * stored // len(table.weight)  # the rest takes no memory
        before += after - table.weight[:stored].nbytes  # the float table has an index too
    table.loss = Loss(before, after, stored, worst, (errors / norms) ** 0.5 if norms else 0.0)
    if named.format.startswith("fp") and table.loss.relative_error > _MOST_ROUNDING:
        warnings.warn(
            f"Table {named.name!r} has a relative error of {table.loss.relative_error:.2f} as {named.format}, whose "
            'range its values leave. "int8" has a scale for each row.',
            stacklevel=5,  # past no_grad's wrapper
        )
    return table


def _over(
    lookup: Lookup, memo: Mapping[int, Any], output_dtype: torch.dtype, bounds_check: str | None
) -> QuantizedLookup:
    """`lookup`, over the tables that `memo` has for its own."""
    spec = Spec.parse(lookup._spec_text)
    served = (QuantizedEmbeddingBags if spec.pooled else QuantizedEmbeddings)(
        [memo[id(table)] for table in _compat.submodules(lookup.tables).values()],
        features={name: spec.tables[table].name for name, table in spec.features},
        output_dtype=output_dtype,
        bounds_check=bounds_check or (Keying.parse(lookup._keys_text) if lookup._keys_text else spec).bounds_check,
    )
    _compat.copy_forward_hooks(lookup, served)
    return served
