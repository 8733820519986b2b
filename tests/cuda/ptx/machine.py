"""Builds machine.cpp, and mirrors its structures."""

import ctypes
import enum
import functools
import hashlib
import os
import subprocess
from pathlib import Path

from torch._inductor.runtime.cache_dir_utils import default_cache_dir

SOURCE = Path(__file__).with_name("machine.cpp")

# The first slots of a thread, which the machine fills in.
SPECIAL_REGISTERS = "%tid.x %ctaid.x %ctaid.y %ctaid.z %nctaid.x %nctaid.y %nctaid.z %ntid.x %laneid %warpid".split()


class Space(enum.IntEnum):
    GLOBAL = 0
    SHARED = 1
    LOCAL = 2


class Flag(enum.IntEnum):
    FLUSH = 1
    SATURATE = 2
    KEEP_NAN = 4
    WHOLE = 8
    FINITE = 16
    TRANSPOSE = 32


def _fields(ctype, names):
    return [(name, ctype) for name in names.split()]


class Type(ctypes.Structure):
    _fields_ = _fields(ctypes.c_int32, "bits is_signed exponent_bits")


class Step(ctypes.Structure):
    _fields_ = (
        ("operation", ctypes.c_int32),
        *_fields(Type, "type source"),
        *_fields(ctypes.c_int32, "flags rounding mode alignment offset guard negated result a b c d line"),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        ("steps", ctypes.POINTER(Step)),
        ("slots", ctypes.POINTER(ctypes.c_uint64)),
        ("local", ctypes.c_char_p),
        *_fields(ctypes.c_int64, "entry slot_count local_bytes shared_bytes threads"),
        ("grid", ctypes.c_int64 * 3),
        *_fields(ctypes.c_int64, "reverse_programs reverse_threads lockstep failed_line"),
        ("message", ctypes.c_char * 512),
    )


@functools.cache
def library():
    path = Path(default_cache_dir(), f"ptx-machine-{hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:16]}.so")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")  # another test process may be building it too
        flags = "-std=c++17 -O2 -shared -fPIC -ffp-contract=off -frounding-math -fno-strict-aliasing".split()
        subprocess.run(["g++", *flags, SOURCE, "-o", partial], check=True)
        partial.replace(path)
    loaded = ctypes.PyDLL(str(path))  # which holds the GIL, as the machine runs one launch at a time
    loaded.operations.restype = ctypes.c_char_p
    return loaded


@functools.cache
def operations():
    return {name: code for code, name in enumerate(library().operations().decode().split())}
