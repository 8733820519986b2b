"""Kernel text, and its rendering for a variant. Knows nothing of Inductor."""

from .records import WAYS, CacheRecord, Faults, FeatureRecord, TableRecord
from .render import cpp_types, digest, render
from .variant import Inputs, Kind, Variant, sort_kinds

__all__ = [
    "WAYS",
    "CacheRecord",
    "Faults",
    "FeatureRecord",
    "Inputs",
    "Kind",
    "TableRecord",
    "Variant",
    "cpp_types",
    "digest",
    "render",
    "sort_kinds",
]
