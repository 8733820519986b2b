"""Kernel text, and its rendering for a variant. Knows nothing of Inductor."""

from .records import WAYS, BlockRecord, BoundsErrors, CacheRecord, FeatureRecord, LogHeader, PieceRecord, TableRecord
from .render import CPP_TYPES, Entry, cpp_types, digest, render, render_host, render_with, triton_parameters
from .variant import ARGUMENTS, CHUNK, SCAN, Epilogue, Helper, Inputs, Operand, RowType, Variant, sort_row_types

__all__ = [
    "ARGUMENTS",
    "CHUNK",
    "CPP_TYPES",
    "SCAN",
    "WAYS",
    "BlockRecord",
    "BoundsErrors",
    "CacheRecord",
    "Entry",
    "Epilogue",
    "FeatureRecord",
    "Helper",
    "Inputs",
    "LogHeader",
    "Operand",
    "PieceRecord",
    "RowType",
    "TableRecord",
    "Variant",
    "cpp_types",
    "digest",
    "render",
    "render_host",
    "render_with",
    "sort_row_types",
    "triton_parameters",
]
