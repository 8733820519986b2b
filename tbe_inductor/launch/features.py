"""The records that tell a kernel where its tables are."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..spec import Spec
from ..templates import FeatureRecord


class Location(NamedTuple):
    """The part of a `FeatureRecord` that a table's tensors decide."""

    row_type: int = -1
    weights: Any = 0
    stored_rows: Any = 0
    row_map: Any = 0
    map_slots: Any = 0
    cache: Any = 0
    cache_number: int = 0
    table: int = 0


def feature_records(spec: Spec, locations: Sequence[Location]) -> list[FeatureRecord]:
    records = []
    for feature, column in zip(spec.features, spec.columns, strict=False):
        table = spec.tables[feature.table]
        padding_idx = -1 if table.padding_idx is None else table.padding_idx
        record = FeatureRecord(
            rows=table.rows,
            column=column,
            padding_idx=-1 if table.reads_padding else padding_idx,
            untrained_idx=padding_idx,
            mean=int(table.pooling == "mean"),
            masked=int(table.masked),
            id_stride=0 if spec.pooled else table.dim,
            **locations[feature.table]._asdict(),
        )
        records.append(record)
    return records
