"""The private torch APIs behind AOT packages, and behind the entry point of any compiled graph."""

import operator
from typing import Any

import sympy
import torch
from torch._inductor import config
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv

_CATCH = "} catch (const std::exception& e) {"
_RETHROW = "} catch (const std::invalid_argument& e) { throw std::runtime_error(e.what()); \\"
_RETHROW_REFUSAL = _RETHROW.replace("std::invalid_argument", "TbeRefusal")  # 2.14 too drops this call's message
_LOAD = "container->update_constant_buffer("
_CHECKED_LOAD = """#define TBE_CHECKS_COPIES
using TbeContainer = torch::aot_inductor::AOTInductorModelContainer;
using TbeConstants = std::unordered_map<std::string, AtenTensorHandle>;
struct TbeRefusal : std::runtime_error { using runtime_error::runtime_error; };
static void tbe_check_copies(const TbeContainer&, const TbeConstants&);
template <typename... Rest>
static void tbe_load(TbeContainer* container, const TbeConstants& given, bool inactive, bool full,
                     bool user_managed = false, Rest... rest) {
  try {
    if (!user_managed) tbe_check_copies(*container, given);
  } catch (const std::invalid_argument& e) {
    throw TbeRefusal(e.what());
  }
  container->update_constant_buffer(given, inactive, full, user_managed, rest...);
}"""


def size_divisors() -> set[Any]:
    """What the sizes of the graph's tensors are divided by, other than constants."""
    values = [node.meta.get("val") for node in V.graph.graph.nodes]
    sizes: list[Any] = [size for value in values if isinstance(value, torch.Tensor) for size in value.shape]
    expressions = {size.node.expr for size in sizes if isinstance(size, torch.SymInt)}
    divisors = {division.args[1] for expression in expressions for division in expression.atoms(FloorDiv)}
    return {divisor for divisor in divisors if divisor.free_symbols}


def assumed_equalities() -> list[Any]:
    """The equations between sizes that tracing relied on. A package checks none of them."""
    equations = (guard.expr for guard in V.graph.sizevars.shape_env.guards if isinstance(guard.expr, sympy.Eq))
    simplified = dict.fromkeys(map(V.graph.sizevars.simplify, equations))  # one may come out as plain truth
    return [equation for equation in simplified if isinstance(equation, sympy.Eq)]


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


def decorate_call(wrapper: Any, decorator: Any) -> None:
    """Has the output code pass its entry point through a function that it can import."""
    generate_end, name = wrapper.generate_end, decorator.__name__

    def end(result: Any) -> None:
        generate_end(result)
        result.splice(f"from {decorator.__module__} import {name}\ncall = {name}(call)")

    wrapper.generate_end = end


def check_copied_constants(wrapper: Any) -> None:
    """Has `load_constants` call `tbe_check_copies` first, unless it is `user_managed`. Torch copies bytes unseen."""
    lines = wrapper.header._lines
    texts = [line if isinstance(line, str) else "" for line in lines]
    if _CHECKED_LOAD in texts or not any(_LOAD in text for text in texts):
        return
    lines[:] = [text.replace(_LOAD, "tbe_load(container, ") or line for text, line in zip(texts, lines, strict=True)]
    lines.insert(next(i for i, text in enumerate(texts) if _CATCH in text), _RETHROW_REFUSAL)
    lines.insert(next(i for i, text in enumerate(texts) if "#define CONVERT_EXCEPTION_TO" in text), _CHECKED_LOAD)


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
