"""tbe-inductor and its peers behind one interface. Each allocates its own tables, as its users would."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import tbe_inductor as tbe

from .workloads import Workload

LR = 0.01


@dataclasses.dataclass(frozen=True)
class Scenario:
    dtype: torch.dtype = torch.float32
    pooled: bool = True
    adam: bool = False  # otherwise our rowwise Adagrad meets the peers' SGD, which is their fastest step


SCENARIOS = {
    "float32": Scenario(),
    "adam": Scenario(adam=True),
    "float16": Scenario(dtype=torch.float16),
    "unpooled": Scenario(pooled=False),
}


@dataclasses.dataclass
class Contender:
    name: str
    ours: bool
    rule: str  # "sgd", "rowwise_adagrad" or "adam"
    weights: Sequence[Tensor]
    forward: Callable[..., Tensor]
    optimizer: torch.optim.Optimizer | None = None
    arguments: Callable[[Tensor, Tensor], Sequence[Any]] = lambda *batch: batch  # not timed
    whole_step: Callable[..., object] | None = None  # takes the output's gradient, and then the arguments

    def lookup(self, arguments: Sequence[Any]) -> Tensor:
        with torch.no_grad():
            return self.forward(*arguments)

    def step(self, arguments: Sequence[Any], grad: Tensor) -> None:
        if self.whole_step:
            self.whole_step(grad, *arguments)
            return
        self.forward(*arguments).backward(grad)
        if self.optimizer:
            self.optimizer.step()
            if not self.ours:  # ours leaves no gradient behind
                self.optimizer.zero_grad()


def ours(workload: Workload, scenario: Scenario, device: torch.device) -> list[Contender]:
    tables = [
        tbe.Table(rows, dim, dtype=scenario.dtype) for rows, dim in zip(workload.rows, workload.dims, strict=True)
    ]
    module = (tbe.EmbeddingBags if scenario.pooled else tbe.Embeddings)(
        tables, output_dtype=scenario.dtype, device=device
    )
    optimizer = (tbe.optim.Adam if scenario.adam else tbe.optim.RowwiseAdagrad)(module, lr=LR)
    torch.compiler.reset()
    forms = {"eager": module, "compiled": torch.compile(module, fullgraph=True, dynamic=True)}
    rule = "adam" if scenario.adam else "rowwise_adagrad"
    found = [Contender(f"tbe {name}", True, rule, module.table_weights(), f, optimizer) for name, f in forms.items()]
    whole_step = _one_graph(module, optimizer, dynamic=True)
    return [*found, dataclasses.replace(found[-1], name="tbe one graph", whole_step=whole_step)]


def _one_graph(model: nn.Module, optimizer: torch.optim.Optimizer, **options: Any) -> Callable[..., Tensor]:
    def step(grad: Tensor, *batch: Any) -> Tensor:
        output = model(*batch)
        output.backward(grad)
        optimizer.step()
        return output.detach()  # or the lookup, on which this gradient does not depend, would be dropped

    return torch._dynamo.config.patch(trace_autograd_ops=True)(torch.compile(step, fullgraph=True, **options))


class Loop(nn.Module):
    def __init__(self, layers: list[nn.Module], dim: int) -> None:
        super().__init__()
        self.layers, self.dim = nn.ModuleList(layers), dim

    def by_table(self, *inputs: tuple[Tensor, ...]) -> list[Tensor]:
        return [layer(*x) for layer, x in zip(self.layers, inputs, strict=True)]

    def forward(self, *inputs: tuple[Tensor, ...]) -> Tensor:
        outputs = self.by_table(*inputs)
        return torch.cat(outputs, dim=self.dim) if len(outputs) > 1 else outputs[0]


def loop(workload: Workload, scenario: Scenario, device: torch.device) -> Contender:
    layer: Any = functools.partial(nn.EmbeddingBag, mode="sum") if scenario.pooled else nn.Embedding
    layers = [
        layer(rows, dim, sparse=True, _weight=torch.empty(rows, dim, dtype=scenario.dtype, device=device))
        for rows, dim in zip(workload.rows, workload.dims, strict=True)
    ]

    def by_table(indices: Tensor, offsets: Tensor) -> list[tuple[Tensor, ...]]:
        starts = offsets[:: workload.batch_size].tolist()
        ids = indices.tensor_split(starts[1:-1])
        bags = offsets[:-1].view(len(layers), -1)
        return [(ids[t], bags[t] - starts[t]) if scenario.pooled else (ids[t],) for t in range(len(layers))]

    forward, weights = Loop(layers, int(scenario.pooled)), [layer.weight for layer in layers]
    optimizer = (torch.optim.SparseAdam if scenario.adam else torch.optim.SGD)(weights, lr=LR)
    return Contender("nn loop", False, "adam" if scenario.adam else "sgd", weights, forward, optimizer, by_table)


def batched_loop(workload: Workload, device: torch.device) -> list[Contender]:
    """The peers' loop under our back end, with our rowwise Adagrad."""
    stock: Any = loop(workload, SCENARIOS["float32"], device)
    model, optimizer = stock.forward, tbe.optim.RowwiseAdagrad(stock.forward, lr=LR)
    forward = torch.compile(model, backend="tbe", fullgraph=True)
    first = Contender("tbe loop", True, "rowwise_adagrad", stock.weights, forward, optimizer, stock.arguments)
    whole_step = _one_graph(model, optimizer, backend="tbe")
    return [first, dataclasses.replace(first, name="tbe loop, one graph", whole_step=whole_step)]


def fbgemm(workload: Workload, scenario: Scenario, device: torch.device) -> Contender | str:
    """FBGEMM with its default bounds check, or the reason why it cannot take part."""
    try:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops
    except (ImportError, OSError) as error:
        return f"it cannot be imported ({error}); pip install '.[fbgemm]'"
    on_cpu = device.type == "cpu"
    if any(dim % 4 for dim in workload.dims):
        return "it needs widths that are multiples of 4"
    if scenario.adam and on_cpu:
        return "it has no Adam on a CPU"
    if not on_cpu and not hasattr(torch.ops.fbgemm, "split_embedding_codegen_forward_unweighted_cuda"):
        return "the installed build is for CPUs"

    where = (
        (ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)
        if on_cpu
        else (ops.EmbeddingLocation.DEVICE, ops.ComputeDevice.CUDA)
    )
    precision = ops.SparseType.from_dtype(scenario.dtype)
    module = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, dim, *where) for rows, dim in zip(workload.rows, workload.dims, strict=True)],
        optimizer=ops.OptimType.ADAM if scenario.adam else ops.OptimType.EXACT_SGD,
        learning_rate=LR,
        weights_precision=precision,
        output_dtype=precision,
        pooling_mode=ops.PoolingMode.SUM if scenario.pooled else ops.PoolingMode.NONE,
        device=device,
    )
    return Contender("FBGEMM", False, "adam" if scenario.adam else "sgd", module.split_embedding_weights(), module)
