"""The private torch APIs for running a model only to see what it would do."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .graphs import named_arguments


class Interceptor(TorchDispatchMode):
    """A dispatch mode under which Dynamo still traces, and which sees the ops of its graphs when they run."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that `op` declares as mutated."""
    given = named_arguments(op, args, kwargs)
    return [given[argument.name] for argument in op._schema.arguments if argument.is_write]


def keeping_versions(tensors: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    return torch.autograd._unsafe_preserve_version_counter(tuple(t for t in tensors if not t.is_inference()))


@contextlib.contextmanager
def traced(model: Callable[..., Any], backend: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """`model` under Dynamo. Past its limit of recompilations Dynamo would run a frame as it is, unseen by `backend`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    # Dynamo keeps graphs, and what it has learnt of sizes, by code object.
    call.__code__ = call.__code__.replace()
    limits = torch._dynamo.config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20)
    with limits, torch.compiler.set_stance(force_backend=backend):  # for parts that were compiled on their own
        yield torch.compile(call, backend=backend, dynamic=False)
