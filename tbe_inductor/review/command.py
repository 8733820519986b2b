"""`python -m tbe_inductor kernels`: the kernels of tables and an optimizer that are given on the command line."""

import argparse
import dataclasses
import re
from typing import Any

import torch
from torch import nn

from .. import optim
from ..errors import ConfigError, Error
from ..modules import EmbeddingBags, Embeddings
from ..serving import quantize
from ..spec import FLOAT_DTYPES, FORMATS, INDEX_DTYPES, Table, dtype_name
from . import offline
from .capture import kernels, listing

_DTYPES = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}
_OPTIMIZERS = [name for name in optim.__all__ if name != "FusedOptimizer"]
_ROWS = 4  # that a table is built with; a kernel does not depend on their number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tables",
        nargs="+",
        type=_table,
        default=[_table("1000000x128")],
        metavar="ROWSxDIM[:OPTION...]",
        help=f"options are {', '.join(_DTYPES)}, sum, mean, padding and cached (default: 1000000x128)",
    )
    parser.add_argument(
        "--optimizer",
        choices=[*_OPTIMIZERS, "none"],
        help="none leaves out the backward (default: RowwiseAdagrad)",
    )
    parser.add_argument("--quantize", choices=FORMATS, help="as tbe.quantize leaves the tables, with no optimizer")
    parser.add_argument("--pruned", action="store_true", help="with --quantize: behind row maps")
    parser.add_argument("--unpooled", action="store_true", help="as tbe.Embeddings")
    parser.add_argument("--weighted", action="store_true", help="with per-sample weights")
    parser.add_argument("--index-dtype", choices=list(map(dtype_name, INDEX_DTYPES)), default="int64")
    parser.add_argument("--output-dtype", choices=_DTYPES, default="float32")
    parser.add_argument("--bounds-check", choices=("error", "warn", "ignore"), default="error")
    parser.add_argument("--target", choices=("cuda", "cpu"), default="cuda", help="Triton or C++ (default: cuda)")
    parser.add_argument("--arch", help="also compile for this GPU, such as sm_90 or gfx942, and report on the result")


def run(options: argparse.Namespace) -> str:
    if options.arch and options.target != "cuda":
        raise ConfigError("--arch names a GPU, so it cannot go with --target cpu.")
    model, arguments = _build(options)

    def step() -> None:
        if (output := model(*arguments)).requires_grad:
            output.backward(torch.zeros_like(output))

    with torch.set_grad_enabled(options.optimizer != "none" and not options.quantize):
        text = listing(kernels(model, *arguments, target=options.target), options.target)
        return text + _tabulate(options.arch, offline.compile_for(options.arch, step)) if options.arch else text


def _table(text: str) -> Table:
    size, *words = text.split(":")
    meanings: dict[str, dict[str, Any]] = {name: {"dtype": dtype} for name, dtype in _DTYPES.items()}
    meanings.update(sum={"pooling": "sum"}, mean={"pooling": "mean"}, padding={"padding_idx": 0})
    meanings.update(cached={"placement": "cached"})
    if not re.fullmatch(r"\d+x\d+", size) or not set(words) <= set(meanings):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 5000x16:mean. The options are {', '.join(meanings)}.")
    try:
        table = Table(*map(int, size.split("x")), **{key: value for w in words for key, value in meanings[w].items()})
    except Error as error:
        raise argparse.ArgumentTypeError(f"{text}: {error}") from None
    return dataclasses.replace(table, rows=_ROWS)


def _build(options: argparse.Namespace) -> tuple[nn.Module, list[torch.Tensor]]:
    if options.weighted and options.unpooled:
        raise ConfigError("An unpooled lookup takes no per-sample weights. Leave out --weighted or --unpooled.")
    if options.quantize and options.optimizer not in (None, "none"):
        raise ConfigError("Quantised tables cannot be trained. Leave out --quantize or --optimizer.")
    if options.pruned and not options.quantize:
        raise ConfigError("Only quantised tables are pruned. Add --quantize; fp32 keeps the rows as they are.")
    model = (Embeddings if options.unpooled else EmbeddingBags)(
        options.tables, output_dtype=_DTYPES[options.output_dtype], bounds_check=options.bounds_check
    )
    if options.quantize:
        keep = {name: torch.arange(_ROWS) > 0 for name in model.tables if options.pruned}
        model = quantize(model, options.quantize, keep=keep, output_dtype=_DTYPES[options.output_dtype])
    elif options.optimizer != "none":
        getattr(optim, options.optimizer or "RowwiseAdagrad")(model, in_backward=True)
    offsets = torch.arange(2 * len(options.tables) + 1, dtype=getattr(torch, options.index_dtype))
    indices = torch.ones_like(offsets[1:])
    return model, [indices, offsets, *[torch.ones(len(indices), requires_grad=True)] * options.weighted]


def _tabulate(architecture: str, usages: list[offline.Usage]) -> str:
    lines = [f"{'Compiled for ' + architecture:<28}  registers  spilled bytes  widest load  warps  KB in flight"]
    for kernel, dim, registers, spilled, load, _, warps, in_flight in usages:
        name = kernel if dim is None else f"{kernel}, D={dim}"
        flight = f"{warps or '-':>7}{warps * in_flight // 1024 or '-':>14}"
        lines.append(f"{name:<28}{registers:>11}{spilled:>15}{f'{load} bytes' if load else '-':>13}{flight}")
    return "\n" + "".join(f"# {line}\n" for line in lines)
