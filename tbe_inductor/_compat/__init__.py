"""The only layer that touches private torch APIs, so that a new torch release is work in one place."""

import functools
import operator
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

_OLDEST, _NEWEST = (2, 11), (2, 14)


def check_torch_version(version: str) -> None:
    release = tuple(int(part) for part in version.split(".")[:2])
    supported = "tbe-inductor supports torch {}.{} to {}.{}".format(*_OLDEST, *_NEWEST)
    if release < _OLDEST:
        raise ImportError(f"{supported}, and this is torch {version}. Upgrade torch.")
    if release > _NEWEST:
        warnings.warn(f"{supported}, and has not been tested with torch {version}.", stacklevel=2)


check_torch_version(torch.__version__)

# ruff: noqa: E402
from torch._decomp import get_decompositions
from torch._dynamo import convert_frame
from torch._inductor import config, cpp_builder
from torch._inductor.codecache import PyCodeCache
from torch._inductor.custom_graph_pass import get_hash_for_files
from torch._inductor.exc import CppCompileError, InvalidCxxCompiler
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.autograd import forward_ad
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _foreach_utils, _pytree

__all__ = [
    "CppCompileError",
    "DataDependentOutputException",
    "InvalidCxxCompiler",
    "get_decompositions",
    "get_hash_for_files",
]

BUILTIN_MODULES = "torch._C._nn torch._C._special torch._C._linalg"  # of functions that Dynamo's graphs call
DUAL_LEVEL = "torch.autograd.forward_ad._current_level"
_PLAIN_TYPES: set[type] = {torch.Tensor, torch.nn.Parameter, type(None)}
_version = operator.attrgetter("_version")
_make_wrapper = torch.Tensor._make_wrapper_subclass
_storage_address = torch._C._storage_address  # type: ignore[attr-defined]
_refuse_memory = torch._C._set_storage_data_ptr_access_error_msg
_SKIPS_PARAMETER_GUARDS = torch.__version__ < "2.14"

no_torch_function: Any = torch._C._disabled_torch_function_impl
# C functions, whose public wrappers are Python.
increment_versions: Any = torch._C._increment_version
set_grad_mode = torch._C._set_grad_enabled
without_subclasses = torch._C.DisableTorchFunctionSubclass
below_autograd = torch._C._AutoDispatchBelowAutograd
# As Inductor allocates, without the dispatcher.
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
dict_version = torch._C._dynamo.guards.dict_version  # changes with the dict, and no other dict has the same
find_cpp_compiler = cpp_builder.get_cpp_compiler
load_python = PyCodeCache.load


def compile_lock() -> AbstractContextManager[Any]:
    return convert_frame.compile_lock


def leaves(tree: Any) -> list[Any]:
    return _pytree.tree_leaves(tree)


def map_leaves(chosen: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    """`chosen` is a type or a predicate."""
    return _pytree.tree_map_only(chosen, function, tree)


def treat_as_dict(cls: type) -> None:
    """Has torch's utilities look into a subclass of dict, and rebuild it as a plain one."""
    node = _pytree.SUPPORTED_NODES[dict]
    _pytree.register_pytree_node(
        cls, node.flatten_fn, node.unflatten_fn, flatten_with_keys_fn=node.flatten_with_keys_fn
    )


def environment_reader(name: str) -> Callable[[], object]:
    """Tells whether a variable has changed. `os.environ.get` raises twice inside for one that is not set."""
    return functools.partial(os.environ._data.get, os.environ.encodekey(name))  # type: ignore[attr-defined]


def is_exporting() -> bool:
    """Dynamo 2.11 answers `torch.compiler.is_exporting()` with True under plain `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def guard_parameter(weight: torch.Tensor) -> bool:
    """Makes Dynamo recompile when `weight`, whose `.grad` is to stay None, is frozen, thawed or converted.

    Torch 2.11 skips a Parameter's guard while its module's dict is unchanged, unless an attribute is guarded too.
    """
    return _SKIPS_PARAMETER_GUARDS and weight.grad is None


def in_dual_level() -> bool:
    """Whether forward-mode AD is on."""
    return forward_ad._current_level >= 0


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def submodules(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def own_parameters(module: Any) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def module_state(module: torch.nn.Module, without: str) -> dict[str, Any]:
    """What `__setstate__` takes, less one Parameter."""
    state = torch.nn.Module.__getstate__(module)
    return {**state, "_parameters": {key: value for key, value in module._parameters.items() if key != without}}


def without_submodules(state: dict[str, Any]) -> dict[str, Any]:
    return {**state, "_modules": {}}


def copy_forward_hooks(source: torch.nn.Module, target: torch.nn.Module) -> None:
    vars(target).update({k: v.copy() for k, v in vars(source).items() if k.startswith("_forward_") and "hooks" in k})


def run_forward_pre_hooks(module: torch.nn.Module) -> None:
    for key, hook in module._forward_pre_hooks.items():
        hook(module, (), {}) if key in module._forward_pre_hooks_with_kwargs else hook(module, ())


def tensor_guard(tensors: Sequence[torch.Tensor], any_size: bool = False) -> Callable[..., bool]:
    """A check, in C++, that its arguments have the types, devices, sizes and strides that `tensors` have now."""
    if len(set(map(id, tensors))) < len(tensors):  # one guard refuses a tensor that it meets twice, as a tied table is
        each = [tensor_guard([tensor], any_size) for tensor in tensors]
        return lambda *now: all(guard(tensor) for guard, tensor in zip(each, now, strict=True))
    free = [[None] * t.dim() for t in tensors]
    sizes, strides = (
        (free, free) if any_size else ([list(t.shape) for t in tensors], [list(t.stride()) for t in tensors])
    )
    guards = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore


def add_to_cache_keys(name: str, value: str) -> None:
    """Makes `value` part of the key of every graph that Inductor and AOTAutograd cache from now on.

    `torch.compiler.config.cache_key_tag` would do, but it is one string and it is the user's. In torch 2.14 an
    assignment holds for one thread, and a GPU's backward is compiled on another, so the default is changed too.
    """
    if config.unsafe_marked_cacheable_functions.get(name) != value:
        entry = config._config["unsafe_marked_cacheable_functions"]  # type: ignore[attr-defined]
        entry.default = {**entry.default, name: value}
        config.unsafe_marked_cacheable_functions = {**config.unsafe_marked_cacheable_functions, name: value}


def save_as_its_class(module: torch.nn.Module, *args: Any) -> None:
    """For an instance's own `_save_to_state_dict`."""
    type(module)._save_to_state_dict(module, *args)


def count_as_plain(cls: type) -> None:
    """For a subclass of ours that lets our own ops pass."""
    _PLAIN_TYPES.add(cls)


def is_plain(tensor: object) -> bool:
    """Whether its memory holds its values, and no subclass has a say in them."""
    return tensor is not None and type(tensor) in _PLAIN_TYPES


def is_plain_call(*args: torch.Tensor | None, tables: Sequence[torch.Tensor] = ()) -> bool:
    """Whether no subclass, mode, transform or profiler would see an op on these, so that dispatching it is idle."""
    return (
        _PLAIN_TYPES.issuperset(map(type, args))
        and _PLAIN_TYPES.issuperset(map(type, tables))
        and not args[0].is_meta  # type: ignore[union-attr]
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._get_tracing_state()
        and not torch.autograd._profiler_enabled()
    )


def is_step_observed(optimizer: torch.optim.Optimizer, before: int, after: int) -> bool:
    """Whether a profiler would see `optimizer.step()`, or any hook but so many global ones `before` and `after`."""
    own_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    hooks = own_hooks or len(_global_optimizer_pre_hooks) > before or len(_global_optimizer_post_hooks) > after
    return bool(hooks) or (not torch.compiler.is_dynamo_compiling() and torch.autograd._profiler_enabled())


def without_hooks(step: Any) -> Any:
    """An optimizer class's `step`, less the wrapper that torch gives it for hooks and the profiler."""
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def mark_as_wrapped(step: Any) -> None:
    """Keeps torch from wrapping `step` for hooks, and a scheduler from wrapping it in what Dynamo refuses (2.14)."""
    vars(step).update(hooked=True, _wrapped_by_lr_sched=True)


def allow_foreach(cls: type[torch.Tensor]) -> None:
    """Has torch's utilities pass tensors of this class to its `_foreach` ops, all at once, as DTensor does."""
    if cls not in _foreach_utils._foreach_supported_types:
        _foreach_utils._foreach_supported_types.append(cls)


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """Tells a scheduler that the optimizer has stepped."""
    vars(optimizer)["_opt_called"] = True


def has_schedulers_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a scheduler has wrapped `optimizer.step`, and nothing else has."""
    step: Any = vars(optimizer).get("step")
    is_schedulers = getattr(step, "__globals__", None) is vars(torch.optim.lr_scheduler)
    return is_schedulers and step.__wrapped__ is type(optimizer).step


def wrapper_tensor(cls: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device, refusal: str) -> Any:
    """A tensor whose class sees every op on it. It has no memory, and C++ that asks for that raises `refusal`."""
    tensor = _make_wrapper(cls, shape, dtype=dtype, device=device)
    _refuse_memory(_storage_address(tensor), refusal)
    return tensor


def jagged_like(ids: Any, values: torch.Tensor) -> torch.Tensor:
    """A nested tensor with the layout of `ids`, which has a row of `values` for each."""
    lengths = {"min_seqlen": ids._maybe_min_seqlen, "max_seqlen": ids._maybe_max_seqlen}
    return torch.nested.nested_tensor_from_jagged(values, ids.offsets(), ids.lengths(), ids._ragged_idx, **lengths)


def entries(sparse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows and values of a gradient that may be uncoalesced."""
    sparse = sparse.detach() if sparse.sparse_dim() == 1 else sparse.detach().to_dense().to_sparse(1)
    return sparse._indices()[0], sparse._values()


def joined_entries(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The sum of sparse tensors, uncoalesced."""
    indices, values = torch.cat([t._indices() for t in tensors], 1), torch.cat([t._values() for t in tensors])
    return torch.sparse_coo_tensor(indices, values, tensors[0].shape, check_invariants=False)


@torch.compiler.assume_constant_result
def has_gradient_hooks(weight: torch.Tensor) -> bool:
    return bool(weight._backward_hooks)


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether either `vmap` of torch's has made it."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor) or torch._C._functorch.is_batchedtensor(tensor)


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values are not what its memory holds. The dispatcher resolves such a tensor for an op."""
    return tensor._is_zerotensor() or tensor.is_neg()
