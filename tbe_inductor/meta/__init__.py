"""Shapes, dtypes and checks of every op. All of it is safe for symbolic and unbacked sizes, and adds no guard."""

from .checks import (
    Batch,
    bags_per_feature,
    check_bags,
    check_batch,
    check_dense,
    check_ids,
    check_row_map,
    check_sizes,
    check_table,
    check_tables,
    device_of,
    info_B_num_bits,
    output_shape,
    refuse_tangents,
)

__all__ = [
    "Batch",
    "bags_per_feature",
    "check_bags",
    "check_batch",
    "check_dense",
    "check_ids",
    "check_row_map",
    "check_sizes",
    "check_table",
    "check_tables",
    "device_of",
    "info_B_num_bits",
    "output_shape",
    "refuse_tangents",
]
