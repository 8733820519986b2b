"""What each PTX instruction means, in the machine's steps. One that is not known raises LookupError or ValueError."""

import re

from .machine import Flag, Space, Type, operations
from .parser import Label

TYPES = {
    **{f"{kind}{bits}": Type(bits, kind == "s", 0) for kind in "bus" for bits in (8, 16, 32, 64)},
    **{"f64": Type(64, 1, 11), "f32": Type(32, 1, 8), "f16": Type(16, 1, 5), "bf16": Type(16, 1, 8)},
    **{"e4m3": Type(8, 1, 4), "e5m2": Type(8, 1, 5), "pred": Type(1, 0, 0)},
}
PREDICATE, U32, U64 = TYPES["pred"], TYPES["u32"], TYPES["u64"]
SPACES = {
    **dict.fromkeys(["global", "const"], Space.GLOBAL),
    **dict.fromkeys(["shared", "shared::cta"], Space.SHARED),
    **dict.fromkeys(["local", "param", "param::entry", "param::func"], Space.LOCAL),
}
ROUNDINGS = {f"{mode}{whole}": code for code, mode in enumerate(["rn", "rz", "rm", "rp"]) for whole in ("", "i")}
FLAGS = {
    **{"ftz": Flag.FLUSH, "sat": Flag.SATURATE, "NaN": Flag.KEEP_NAN, "satfinite": Flag.FINITE},
    **dict.fromkeys(["rni", "rzi", "rmi", "rpi"], Flag.WHOLE),
}
# Bit sets of the outcomes less (1), equal (2), greater (4) and unordered (8).
ORDERED = {"lt": 1, "eq": 2, "le": 3, "gt": 4, "ne": 5, "ge": 6}
COMPARISONS = {
    **ORDERED,
    **{f"{name}u": outcomes | 8 for name, outcomes in ORDERED.items()},
    **{"lo": 1, "ls": 3, "hi": 4, "hs": 6, "num": 7, "nan": 8},
}
# These order or cache memory accesses, which one thread at a time cannot notice.
HINT = re.compile(r"relaxed|acquire|release|acq_rel|volatile|weak|cta|gpu|sys|nc|c[agsv]|w[bt]|L[12]::\w+")

_LOWERINGS = {}


def lower(out, instruction):
    """Passes the instruction's types and other modifiers to its lowering, and then its operands."""
    types = [name for name in instruction.modifiers if name.removesuffix("x2") in TYPES]
    modifiers = [name for name in instruction.modifiers if name not in types and not HINT.fullmatch(name)]
    lowering, known = _LOWERINGS[instruction.name]
    if unknown := set(modifiers) - known:
        raise ValueError(unknown)
    lowering(out, types, modifiers, *instruction.operands)


def _lowers(names, *modifiers):
    known = {name for group in modifiers for name in (group.split() if isinstance(group, str) else group)}

    def register(lowering):
        _LOWERINGS.update(dict.fromkeys(names.split(), (lowering, known)))
        return lowering

    return register


def _elements(operand):
    return operand.strip("{}()").replace(",", " ").split()


def _chosen(table, modifiers, default):
    return next((table[name] for name in modifiers if name in table), default)


def _numerics(modifiers):
    return {"flags": sum(FLAGS.get(name, 0) for name in modifiers), "rounding": _chosen(ROUNDINGS, modifiers, 0)}


def _unpack(out, operand, bits, count):
    return [out.emit("bfe", U64, operand, str(at * bits), str(bits)) for at in range(count)]


def _pack(out, parts, bits, into):
    packed = "0"
    for at, part in enumerate(parts):
        packed = out.emit("bfi", U64, part, packed, str(at * bits), str(bits))
    out.emit("move", U64, packed, into=into)


def _each_half(out, operation, name, sources, into, **fields):
    """One step, or one for each half of a type such as f16x2."""
    kind = TYPES[name.removesuffix("x2")]
    if name in TYPES:
        out.emit(operation, kind, *sources, into=into, **fields)
    else:
        halves = zip(*(_unpack(out, source, kind.bits, 2) for source in sources), strict=True)
        _pack(out, [out.emit(operation, kind, *half, **fields) for half in halves], kind.bits, into)


# Arithmetic


@_lowers("div rem neg abs min max fma copysign", ROUNDINGS, "ftz sat NaN approx full")
@_lowers("sqrt rsqrt rcp ex2 lg2 sin cos tanh", ROUNDINGS, "ftz approx")
@_lowers("and or xor not shl shr bfe bfi prmt popc clz brev")
def _arithmetic(out, types, modifiers, result, *sources):
    _each_half(out, out.instruction.name, types[0], sources, result, **_numerics(modifiers))


@_lowers("add sub addc subc", ROUNDINGS, "ftz cc")
def _add(out, types, modifiers, result, a, b):
    name = out.instruction.name
    operation = "sub" if name.startswith("sub") else "add"
    if "cc" not in modifiers and not name.endswith("c"):
        _each_half(out, operation, types[0], [a, b], result, **_numerics(modifiers))
        return
    kind, carry = Type(TYPES[types[0]].bits, 0, 0), out.slot_for("carry")
    wrapped = COMPARISONS["gt" if operation == "sub" else "lt"]
    partial = out.emit(operation, kind, a, b)
    total = out.emit(operation, kind, partial, carry if name.endswith("c") else "0")
    if "cc" in modifiers:
        wraps = (out.emit("compare", kind, *pair, mode=wrapped) for pair in ((partial, a), (total, partial)))
        out.emit("or", PREDICATE, *wraps, into=carry)
    out.emit("move", kind, total, into=result)


@_lowers("mul mad madc", ROUNDINGS, "ftz lo hi wide cc")
def _multiply(out, types, modifiers, result, a, b, addend=None):
    if not {"lo", "hi", "wide"} & set(modifiers):
        operation, sources = ("fma", [a, b, addend]) if addend else ("mul", [a, b])
        _each_half(out, operation, types[0], sources, result, **_numerics(modifiers))
        return
    kind = TYPES[types[0]]
    if "wide" in modifiers:
        narrow, kind = kind, Type(2 * kind.bits, kind.is_signed, 0)
        a, b = (out.emit("convert", kind, factor, source=narrow) for factor in (a, b))
    product = out.emit("mul_hi" if "hi" in modifiers else "mul", kind, a, b, into=None if addend else result)
    if addend:
        _add(out, [f"u{kind.bits}"], modifiers, result, product, addend)


@_lowers("shf", "l r wrap clamp")
def _funnel_shift(out, types, modifiers, result, low, high, count):
    count = out.emit("and", U32, count, "31") if "wrap" in modifiers else out.emit("min", U32, count, "32")
    start = out.emit("sub", U32, "32", count) if "l" in modifiers else count
    out.emit("bfe", U64, out.emit("bfi", U64, high, low, "32", "32"), start, "32", into=result)


@_lowers("lop3")
def _truth_table(out, types, modifiers, result, a, b, c, table):
    total = "0"
    for row in range(8):
        if int(table, 0) >> row & 1:
            x, y, z = (value if row & bit else out.emit("not", U32, value) for value, bit in ((a, 4), (b, 2), (c, 1)))
            total = out.emit("or", U32, total, out.emit("and", U32, x, out.emit("and", U32, y, z)))
    out.emit("move", U32, total, into=result)


@_lowers("cvt", ROUNDINGS, FLAGS)
def _convert(out, types, modifiers, result, *sources):
    to, source = (TYPES[name.removesuffix("x2")] for name in types)
    fields = {"source": source, **_numerics(modifiers)}
    if types[0] in TYPES:
        out.emit("convert", to, *sources, into=result, **fields)
    else:
        halves = reversed(sources) if len(sources) == 2 else _unpack(out, *sources, source.bits, 2)
        _pack(out, [out.emit("convert", to, half, **fields) for half in halves], to.bits, result)


@_lowers("setp", COMPARISONS, "ftz and or xor")
def _compare(out, types, modifiers, results, a, b, other=None):
    kind = TYPES[types[0].removesuffix("x2")]
    fields = {"mode": COMPARISONS[modifiers[0]], **_numerics(modifiers)}
    if types[0] in TYPES:
        answers = [out.emit("compare", kind, a, b, **fields)]
        answers += [out.emit("not", PREDICATE, *answers)] if "|" in results else []
    else:
        halves = zip(_unpack(out, a, kind.bits, 2), _unpack(out, b, kind.bits, 2), strict=True)
        answers = [out.emit("compare", kind, *half, **fields) for half in halves]
    for result, answer in zip(results.split("|"), answers, strict=True):
        out.emit(modifiers[1] if other else "move", PREDICATE, answer, other or "0", into=result)


@_lowers("selp")
def _select(out, types, modifiers, result, *sources):
    out.emit("select", U64, *sources, into=result)


@_lowers("mov")
def _move(out, types, modifiers, result, source):
    results, sources, bits = _elements(result), _elements(source), TYPES[types[0]].bits
    if len(sources) > 1:
        _pack(out, sources, bits // len(sources), result)
    elif len(results) > 1:
        for into, part in zip(results, _unpack(out, source, bits // len(results), len(results)), strict=True):
            out.emit("move", U64, part, into=into)
    else:
        out.emit("move", U64, source, into=result)


# Memory


def _accesses(modifiers, address, kind, count):
    """The base of a vector, and the fields of each element's step. The first checks the alignment of the whole."""
    base, _, offset = address.strip("[]").replace(" ", "").partition("+")
    space, width = _chosen(SPACES, modifiers, Space.GLOBAL), kind.bits // 8
    return base, [
        {"mode": space, "offset": int(offset or "0", 0) + at * width, "alignment": width * (1 if at else count)}
        for at in range(count)
    ]


@_lowers("ld", SPACES, "v2 v4 v8")
def _load(out, types, modifiers, results, address, policy=None):
    kind, results = TYPES[types[0]], _elements(results)
    base, accesses = _accesses(modifiers, address, kind, len(results))
    for result, access in zip(results, accesses, strict=True):
        out.emit("load", kind, base, into=result, **access)


@_lowers("st", SPACES, "v2 v4 v8")
def _store(out, types, modifiers, address, values, policy=None):
    kind, values = TYPES[types[0]], _elements(values)
    base, accesses = _accesses(modifiers, address, kind, len(values))
    if accesses[0]["mode"] == Space.GLOBAL:
        out.emit("pause", U64, guard=out.constant(1), negated=False)
    for value, access in zip(values, accesses, strict=True):
        out.emit("store", kind, base, value, into="_", **access)


@_lowers("atom", SPACES, "v2 v4 v8 noftz add min max and or xor exch cas")
def _atomic(out, types, modifiers, results, address, values, replacement=None):
    """A plain load and store, since no other thread runs in between."""
    (operation,) = (name for name in modifiers if name in ("add", "min", "max", "and", "or", "xor", "exch", "cas"))
    kind, values = TYPES.get(types[0], U32), _elements(values)
    base, accesses = _accesses(modifiers, address, kind, len(values))
    for result, value, access in zip(_elements(results), values, accesses, strict=False):
        old, new = out.emit("load", kind, base, **access), out.slot_for(object())
        if operation == "exch":
            new = value
        elif operation == "cas":
            out.emit(
                "select", kind, replacement, old, out.emit("compare", kind, old, value, mode=ORDERED["eq"]), into=new
            )
        else:
            _each_half(out, operation, types[0], [old, value], new)
        out.emit("store", kind, base, new, into="_", **access)
        out.emit("move", kind, old, into=result)


@_lowers("red", SPACES, "v2 v4 v8 noftz add min max and or xor")
def _atomic_without_result(out, types, modifiers, address, values):
    _atomic(out, types, modifiers, "_ " * len(_elements(values)), address, values)


@_lowers("cvta", SPACES, "to")
def _change_space(out, types, modifiers, result, address):
    space = _chosen(SPACES, modifiers, Space.GLOBAL)
    start = "0" if space == Space.GLOBAL else out.emit("generic", U64, mode=space)
    out.emit("sub" if "to" in modifiers else "add", U64, address, start, into=result)


@_lowers("fence membar createpolicy", "sc gl fractional")
def _nothing(out, types, modifiers, *operands):
    pass


# Between threads


@_lowers("bar barrier", "sync aligned warp")
def _barrier(out, types, modifiers, name):
    out.emit("warp_barrier" if "warp" in modifiers else "barrier", U32)


@_lowers("shfl", "sync up down bfly idx")
def _shuffle(out, types, modifiers, result, value, lane, limits, members):
    out.emit(f"shfl_{modifiers[1]}", U32, value, lane, limits, into=result)


@_lowers("redux", "sync add min max and or xor")
def _reduce(out, types, modifiers, result, value, members):
    out.emit("redux", TYPES[types[0]], value, members, into=result, mode=operations()[modifiers[1]])


@_lowers("vote", "sync all any ballot")
def _vote(out, types, modifiers, result, answer, members):
    if "ballot" in modifiers:
        answer = out.emit("shl", U32, out.emit("and", U32, answer, "1"), "%laneid")
    operation = operations()["and" if "all" in modifiers else "or"]
    out.emit("redux", TYPES[types[0]], answer, members, into=result, mode=operation)


@_lowers("ldmatrix stmatrix", SPACES, "sync aligned m8n8 x1 x2 x4 trans")
def _matrices(out, types, modifiers, first, second):
    operation = out.instruction.name
    registers, address = (first, second) if operation == "ldmatrix" else (second, first)
    base, (row, *_) = _accesses(["shared"], address, TYPES[types[0]], 8)
    flags = Flag.TRANSPOSE if "trans" in modifiers else 0
    for matrix, register in enumerate(_elements(registers)):
        out.emit(operation, U32, base, str(matrix), register, into=register, flags=flags, **row)


# Control


@_lowers("bra", "uni")
def _branch(out, types, modifiers, target):
    out.emit("jump", U64, target)


@_lowers("brx", "idx uni")
def _switch(out, types, modifiers, index, table):
    first, *others = out.instruction.scope[table].targets
    target = first
    for case, label in enumerate(others, 1):
        target = out.emit("select", U64, label, target, out.emit("compare", U32, index, str(case), mode=ORDERED["eq"]))
    out.emit("jump", U64, target)


@_lowers("trap exit")
def _stop(out, types, modifiers):
    out.emit(out.instruction.name, U64)


@_lowers("ret", "uni")
def _return(out, types, modifiers):
    out.emit("exit" if out.function.is_entry else "jump", U64, out.slot_for(("return", out.function)))


@_lowers("call", "uni")
def _call(out, types, modifiers, *operands):
    """Triton has no recursion, so each function has one frame and one return address."""
    results, name, arguments = ([*operands, ""] if operands[0].startswith("(") else ["", *operands, ""])[:3]
    scope = out.instruction.scope
    results, arguments = ([scope[name] for name in _elements(names)] for names in (results, arguments))
    if name == "__assertfail":
        out.emit("assert_fail", U64, _read(out, arguments[0], 0))
        return
    callee, after = scope[name], Label()
    _copy(out, arguments, callee.parameters)
    out.emit("move", U64, out.slot_for(after), into=out.slot_for(("return", callee)))
    out.emit("jump", U64, name)
    out.place(after)
    _copy(out, callee.results, results)


def _read(out, variable, offset):
    return out.emit("load", U64, str(out.address(variable)), mode=Space.LOCAL, offset=offset, alignment=8)


def _copy(out, sources, targets):
    for source, target in zip(sources, targets, strict=True):
        for offset in range(0, source.size, 8):
            word = _read(out, source, offset)
            out.emit("store", U64, str(out.address(target)), word, mode=Space.LOCAL, offset=offset, alignment=8)
