"""The private torch APIs behind AOT packages."""

import operator
from typing import Any

import sympy
import torch
from torch._inductor import config
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv

_CATCH = "} catch (const std::exception& e) {"
_RETHROW = "} catch (const std::invalid_argument& e) { throw std::runtime_error(e.what()); \\"


def size_divisors() -> set[Any]:
    """What the sizes of the graph's tensors are divided by, other than constants."""
    values = [node.meta.get("val") for node in V.graph.graph.nodes]
    sizes: list[Any] = [size for value in values if isinstance(value, torch.Tensor) for size in value.shape]
    expressions = {size.node.expr for size in sizes if isinstance(size, torch.SymInt)}
    divisors = {division.args[1] for expression in expressions for division in expression.atoms(FloorDiv)}
    return {divisor for divisor in divisors if divisor.free_symbols}


def assumed_equalities() -> list[Any]:
    """The equations between sizes that tracing relied on. A package checks none of them."""
    guards = (V.graph.sizevars.simplify(guard.expr) for guard in V.graph.sizevars.shape_env.guards)
    return [guard for guard in dict.fromkeys(guards) if isinstance(guard, sympy.Eq)]


def is_main_graph() -> bool:
    """Whether the graph being compiled is the package's own, and not a branch, a loop's body or folded constants."""
    return not V.graph.is_const_graph and not hasattr(V.graph, "parent")


def replaceable(source: Any, lowered: Any) -> Any:
    """`lowered`, as a constant that can be swapped. Inductor turns a 1-D one of up to 8 elements into code."""
    if source.op != "get_attr":
        return lowered
    return V.graph.add_tensor_constant(operator.attrgetter(source.target)(V.graph.module), source.target)


def has_tensor_handles() -> bool:
    """Whether every buffer of the package is a tensor. Under one option some are arrays on the stack."""
    return not config.aot_inductor.allow_stack_allocation


def write_first(wrapper: Any, line: str) -> None:
    """Puts `line` before all that the package does with its inputs."""
    if line not in wrapper.lines:
        wrapper.lines.insert(0, line)


def let_messages_out(wrapper: Any) -> None:
    """Makes a `std::invalid_argument` reach the package's caller with its text.

    Torch 2.11 prints an exception, returns a code through its C interface, and raises only "API call failed". The
    exception that replaces ours is a plain one, since the caller may have unloaded the package when it catches it.
    """
    lines = wrapper.header._lines
    texts = [line if isinstance(line, str) else "" for line in lines]
    if _RETHROW not in texts and not any("AOTInductorGetLastError" in text for text in texts):
        for position in [position for position, text in enumerate(texts) if _CATCH in text][:1]:
            lines.insert(position, _RETHROW)
