"""One of our lookups and its fused optimizer, living in FBGEMM's flat buffers.

The buffers are the module's state. The lookup's Parameters and the optimizer's state are views of them, made anew
whenever the buffers are moved, replaced or copied. With no optimizer, `weights_dev` is an ordinary Parameter instead,
and the lookup stays on the meta device: each call lends it views.
"""

import copy
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat import own_buffers, without_submodules
from ...errors import ConfigError, UsageError
from ...memory import empty_table, home, wait_for_gpu
from ...runtime.prepared import Prepared
from ...serving.lookups import QuantizedLookup
from . import arguments
from .base import FlatTables
from .cache import CacheMethods
from .enums import EmbeddingLocation, member
from .optimizers import Recipe

_MEMORIES = ("dev", "host", "uvm")
_MEMORY_OF = {EmbeddingLocation.DEVICE: "dev", EmbeddingLocation.HOST: "host"}  # and "uvm" for the managed ones


class _Split(torch.autograd.Function):
    """`Tensor.split` into tables whose gradients are sparse."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, shapes: Sequence[tuple[int, int]]) -> tuple[Tensor, ...]:
        return whole.detach().split([rows for rows, _ in shapes])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return torch.cat(grads).coalesce(), None


class FusedTables(CacheMethods, FlatTables):
    _ignored_keys = (
        "placeholder_autograd_tensor",
        "bounds_check_warning",
        "table_wise_cache_miss",
        "lxu_cache_weights",
        "iter",
    )

    # The subclass sets these before it calls `_build`.
    table_names: Sequence[str] | None
    _recipe: Recipe | None
    _placements: list[str]
    _cache_options: dict[str, Any]
    _bounds_check: str

    iter: Tensor
    weights_dev: Tensor

    def _build(self, locations: Sequence[Any], device: torch.device) -> None:
        self.current_device = device
        self._locations = [member("location", EmbeddingLocation, location) for location in locations]
        self._assemble()
        self._allocate()
        if self._recipe is None:
            self.weights_dev = nn.Parameter(self.weights_dev.view(-1, self.max_D))
        self._bind()
        self.register_state_dict_post_hook(_drop_views)
        self.register_load_state_dict_post_hook(_bind_after_load)

    def flush(self) -> None:
        """Writes cached rows home."""
        for table in self._lookup.tables.values():
            table.write_back()

    def split_embedding_weights(self) -> list[Tensor]:
        """A `[rows, dim]` view of each table. That of a cached table is current until the next lookup."""
        if self._recipe is None:
            return [weight.detach() for weight in self._split("weights")]
        self._follow_buffers()
        weights = self._lookup.table_weights()
        return [weight.detach()[:rows] for weight, (rows, _) in zip(weights, self._shapes, strict=True)]

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """For each table, views of momentum1 and momentum2 where they exist. Empty if the optimizer has no state."""
        return list(map(list, zip(*map(self._split, self._state_names), strict=True)))

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        return [dict(zip(self._state_names.values(), views, strict=True)) for views in self.split_optimizer_states()]

    def get_optimizer_buffer(self, state: str) -> Tensor:
        self.reset_cache_states()
        buffers = dict(self.named_buffers(recurse=False))
        if state not in buffers:
            raise ConfigError(f"There is no buffer {state!r}. The buffers are {', '.join(buffers)}.")
        return buffers[state]

    def get_states(self, prefix: str) -> tuple[Tensor, ...]:
        """The dev, host and uvm buffers of "weights" or a momentum, and each table's location and offset in them."""
        if prefix not in self._pieces:
            raise ConfigError(f"There is no state {prefix!r}. The states are {', '.join(self._pieces)}.")
        self.reset_cache_states()
        placements = torch.tensor(self._locations, dtype=torch.int32)
        buffers = [getattr(self, f"{prefix}_{memory}") for memory in _MEMORIES]
        return *buffers, placements, torch.tensor(self._offsets(prefix))

    def get_all_states(self) -> list[tuple[Tensor, ...]]:
        return list(map(self.get_states, self._pieces))

    def _assemble(self) -> None:
        names = arguments.table_names(self.table_names, len(self._shapes))
        options = {"bounds_check": self._bounds_check, "sparse": self._recipe is None, **self._cache_options}
        lookup = self._meta_lookup(names, self._placements, **options)
        if self._recipe is None:
            vars(self)["_lookup"] = lookup  # outside the module tree, so that its Parameters are not the module's
        else:
            self._lookup, self._optimizer = (
                lookup,
                self._recipe.cls(lookup, **{**self._recipe.options, "in_backward": True}),
            )

    @torch.compiler.disable  # Inductor cannot join sparse tensors
    def _look_up_unfused(self, *batch: Tensor | None, **options: Any) -> Tensor:
        """Gives `weights_dev` a sparse gradient, with one entry for each row that was read."""
        names, tables = dict(self._lookup.named_parameters()), _Split.apply(self.weights_dev, self._shapes)
        weights = dict(zip(names, tables, strict=True))
        return torch.func.functional_call(self._lookup, weights, batch, options, tie_weights=False)

    def _allocate(self) -> None:
        self._pieces: dict[str, Sequence[tuple[int, ...]]] = {"weights": self._shapes}
        self._state_names: dict[str, str] = {}
        for number, (name, rowwise) in enumerate(self._optimizer._declared_state if self._recipe else (), 1):
            self._state_names[f"momentum{number}"] = name
            self._pieces[f"momentum{number}"] = [shape[: 1 if rowwise else 2] for shape in self._shapes]

        self._memories = [_MEMORY_OF.get(location, "uvm") if self._recipe else "dev" for location in self._locations]
        self._describe_layout()
        self._describe("rows_per_table", [self._shapes[table][0] for table in self.feature_table_map])
        for prefix, shapes in self._pieces.items():
            for memory in _MEMORIES:
                size = sum(math.prod(shapes[table]) for table in self._tables_in(memory))
                flat = empty_table((size,), self._dtype if prefix == "weights" else torch.float32, self._home(memory))
                self.register_buffer(f"{prefix}_{memory}", flat.zero_())
            offsets = self._offsets(prefix)
            self._describe(f"{prefix}_offsets", [offsets[table] for table in self.feature_table_map])
            self._describe(f"{prefix}_placements", [self._locations[t] for t in self.feature_table_map], torch.int32)
        count = torch.zeros(1, dtype=torch.int64, device=self._home(self._memories[0]))
        self.register_buffer("iter", count, persistent=self._recipe is not None and self._recipe.reads_step())

    def _tables_in(self, memory: str) -> list[int]:
        return [table for table, own in enumerate(self._memories) if own == memory]

    def _home(self, memory: str) -> torch.device:
        hosted = memory == "uvm" and set(self._placements) != {"device"}
        return home("host" if hosted else "device", self.current_device)

    def _offsets(self, prefix: str) -> list[int]:
        ends, offsets = dict.fromkeys(_MEMORIES, 0), []
        for memory, shape in zip(self._memories, self._pieces[prefix], strict=True):
            offsets.append(ends[memory])
            ends[memory] += math.prod(shape)
        return offsets

    def _split(self, prefix: str) -> list[Tensor]:
        wait_for_gpu(self.get_buffer(f"{prefix}_uvm"))
        return [
            getattr(self, f"{prefix}_{memory}").view(-1)[start : start + math.prod(shape)].view(shape)
            for memory, start, shape in zip(self._memories, self._offsets(prefix), self._pieces[prefix], strict=True)
        ]

    def _share_step(self) -> None:
        """Each table counts its own updates, and `iter` is the first one's count."""
        for step in self._steps:
            wait_for_gpu(step)
        for step in self._steps[1:]:
            step.copy_(self._steps[0])

    def _flat(self) -> list[Tensor]:
        buffers = own_buffers(self)
        return [buffers[f"{prefix}_{memory}"] for prefix in self._pieces for memory in _MEMORIES]

    def _follow_buffers(self) -> None:
        """A program may assign to a buffer, or to its `.data`. A compiled call cannot look."""
        if not torch.compiler.is_compiling() and not self._bound.fits(None, self._flat()):
            self._bind()

    @torch.inference_mode(False)
    def _bind(self) -> None:
        """Makes the lookup's tables and the optimizer's state views of the buffers, wherever those now are."""
        self.current_device = self.weights_dev.device
        if self._recipe is None:
            return
        tables: Iterable[Any] = self._lookup.tables.values()
        weights, self._bound = self._split("weights"), Prepared(None, self._flat())
        self.iter = self.iter.to(weights[0].device)
        self._steps = [self.iter[0], *(self.iter[0].to(weight.device, copy=True) for weight in weights[1:])]
        states = self.get_optimizer_state() or [{}] * len(weights)
        for table, weight, state, step in zip(tables, weights, states, self._steps, strict=True):
            old = table.weight
            if not len(weight):
                weight = weight.new_zeros(old.shape)
                state = {name: view.new_zeros(1, *view.shape[1:]) for name, view in state.items()}
            self._optimizer.state[old] = {"step": step, **state}
            if (old.data_ptr(), old.device, old.dtype) != (weight.data_ptr(), weight.device, weight.dtype):
                # `.data` has a version counter of its own. A cache would take a neighbour's update for a write.
                table.weight = nn.Parameter(weight.data, old.requires_grad)
        self._optimizer.state_dict()  # hands each table's state on to its new Parameter

    def _apply(self, fn: Any, recurse: bool = True) -> "FusedTables":
        if self._recipe is None:
            super()._apply(fn, recurse)
            self._bind()
            return self
        # Only the buffers are converted, or each table would be copied twice.
        self.reset_cache_states()
        example, was_meta = fn(self.weights_dev.new_empty(1)), self.iter.is_meta
        self.current_device, self._dtype = example.device, example.dtype
        for prefix, memory in itertools.product(self._pieces, _MEMORIES):
            old = self.get_buffer(f"{prefix}_{memory}")
            dtype, device = self._dtype if prefix == "weights" else old.dtype, self._home(memory)
            if (old.dtype, old.device) != (dtype, device):
                new = empty_table(old.shape, dtype, device)
                setattr(self, f"{prefix}_{memory}", new.zero_() if was_meta else new.copy_(old))
            if example.is_cpu and example.is_shared():
                self.get_buffer(f"{prefix}_{memory}").share_memory_()
        if was_meta:
            self.iter = torch.zeros_like(self.iter, device=self.current_device)
        self._bind()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self.reset_cache_states()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if self._recipe is not None:
            state_dict.update(self._lookup.named_parameters(f"{prefix}_lookup"))  # the views load themselves

    def __getstate__(self) -> dict[str, Any]:
        """A copied Parameter is no view, so a copy makes its own lookup and optimizer."""
        if self._recipe is None:
            return super().__getstate__()
        self.flush()
        state = {
            name: value
            for name, value in super().__getstate__().items()
            if name not in ("_optimizer", "_steps", "_bound")
        }
        group = {name: self._optimizer.param_groups[0][name] for name in self._optimizer.defaults}
        frozen = [not weight.requires_grad for weight in self._lookup.parameters()]
        return {**without_submodules(state), "_rebuild": (group, frozen)}

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedTables":
        if isinstance(memo.get(id(self._lookup)), QuantizedLookup):
            raise UsageError("tbe.quantize cannot convert this adapter. Use IntNBitTableBatchedEmbeddingBagsCodegen.")
        memo[id(self)] = duplicate = object.__new__(type(self))
        duplicate.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return duplicate

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["_recipe"] is None:
            super().__setstate__(state)
            return
        group, frozen = state.pop("_rebuild")
        super().__setstate__(state)
        self._assemble()
        self._optimizer.param_groups[0].update(group)
        for weight, is_frozen in zip(self._lookup.parameters(), frozen, strict=True):
            weight.requires_grad_(not is_frozen)
        self._bind()


def _drop_views(module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    for key in [key for key in state_dict if key.startswith(f"{prefix}_lookup.")]:
        del state_dict[key]


def _bind_after_load(module: FusedTables, incompatible: Any) -> None:
    module._bind()
