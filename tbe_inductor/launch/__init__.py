"""Which kernels an op launches, and with what. It is written once, for eager calls and for Inductor's graphs."""

from .batches import Pieces, Unpacked, locate_bags, pack
from .launcher import Address, Launcher, Length, Size
from .lookups import LookupPlan, reading_variant
from .sweep import SweepPlan
from .update import PendingGradient, Target, UpdatePlan, by_launch

__all__ = [
    "Address",
    "Launcher",
    "Length",
    "LookupPlan",
    "PendingGradient",
    "Pieces",
    "Size",
    "SweepPlan",
    "Target",
    "Unpacked",
    "UpdatePlan",
    "by_launch",
    "locate_bags",
    "pack",
    "reading_variant",
]
