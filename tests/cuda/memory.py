"""CPU memory that stands for a GPU's, and the record of which tensors are in it."""

import weakref
from collections import deque

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

GARBAGE = 0x5B  # as an integer of any width it is far from 0 and -1, which kernels use as marks
READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}
WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

_freed = deque(maxlen=32)  # kept from the allocator for a while, so that they stay garbage


def poisoned(size, stride, dtype):
    """An uninitialised buffer. It is spoilt again when freed, for a kernel that has kept its address."""
    length = 0 if 0 in size else 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    buffer = torch.empty(0, dtype=dtype)
    if length == 0:
        return buffer.as_strided(size, stride)
    block = torch.empty(length * dtype.itemsize, dtype=torch.uint8).numpy()
    byte = 0xFF if dtype.is_floating_point else 1 if dtype == torch.bool else GARBAGE
    block.fill(byte)
    lent = block[:]
    weakref.finalize(lent, _free, block, byte)
    return buffer.set_(torch.from_numpy(lent).untyped_storage(), 0, size, stride)


def _free(block, byte):
    block.fill(byte)
    _freed.append(block)


def is_cuda(value):
    if isinstance(value, torch.device):
        return value.type == "cuda"
    return isinstance(value, str) and value.partition(":")[0] == "cuda"


class CudaOnCpu(TorchFunctionMode):
    """Makes on the CPU whatever is asked for on the GPU or in pinned memory."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        args = [torch.device("cpu") if is_cuda(value) else value for value in args]
        kwargs = {key: torch.device("cpu") if is_cuda(value) else value for key, value in (kwargs or {}).items()}
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        return function(*args, **kwargs)


class DeviceMemory(CudaOnCpu):
    """Follows which tensors would be on the GPU, and notes in `syncs` each call that would wait for it."""

    def __init__(self, syncs):
        super().__init__()
        self._syncs = syncs
        self._storages = weakref.WeakSet()

    def add(self, tensor):
        self._storages.add(tensor.untyped_storage())
        return tensor

    def add_all(self, tensors):
        self._storages.update(tensor.untyped_storage() for tensor in tensors)

    def holds(self, value):
        return isinstance(value, torch.Tensor) and value.untyped_storage() in self._storages

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = pytree.tree_leaves((args, kwargs))
        reads_device = any(map(self.holds, inputs))
        if reads_device:
            self._note_sync(function, args, kwargs)
        result = super().__torch_function__(function, types, args, kwargs)
        if is_cuda(kwargs["device"]) if kwargs.get("device") else reads_device:
            given = [value.untyped_storage() for value in inputs if isinstance(value, torch.Tensor)]
            for value in pytree.tree_leaves(result):
                if isinstance(value, torch.Tensor) and value.untyped_storage() not in given:
                    self.add(value)
        return result

    def _note_sync(self, function, args, kwargs):
        name = function.__name__.partition(".")[0]
        if name == "copy_":
            target, source, non_blocking = [*args, kwargs.get("non_blocking")][:3]
            if self.holds(target) != self.holds(source) and not non_blocking:
                self._syncs.append(f"blocking copy to the {'device' if self.holds(target) else 'host'}")
        elif name == "index":  # it has the tag for the sake of masks
            if any(index is not None and index.dtype == torch.bool for index in args[1]):
                self._syncs.append(name)
        elif name in READS or WAITING_TAGS.intersection(getattr(function, "tags", ())):
            self._syncs.append(name)
