"""A small TorchRec model, sharded or whole, and batches that every rank can draw for every other."""

import contextlib
import dataclasses
import os
from unittest import mock

import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec.distributed import comm, embedding, embeddingbag, sharding_plan
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.optim.optimizers import in_backward_optimizer_filter

from tbe_inductor.interop import torchrec as ours
from tbe_inductor.runtime import loader, lookups
from tbe_inductor.templates import Variant

CPU, LR, DIM, B = torch.device("cpu"), 0.1, 8, 4
ADAGRAD = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": LR, "eps": 1e-3}
ROWS = {"a": 11, "b": 7, "c": 5}
FEATURES = {"x": "a", "y": "b", "z": "a", "w": "c"}


def _grid_over_two_hosts(*arguments):
    """TorchRec's own generator makes no column shard narrower than 128."""
    return dataclasses.replace(sharding_plan.column_wise(ranks=[0, 1])(*arguments), sharding_type="grid_shard")


STYLES = {
    "table0": sharding_plan.table_wise(rank=0),
    "table1": sharding_plan.table_wise(rank=1),
    "column": sharding_plan.column_wise(ranks=[1, 0]),
    "column00": sharding_plan.column_wise(ranks=[0, 0]),
    "row": sharding_plan.row_wise(),
    "table_row": sharding_plan.table_row_wise(host_index=0),
    "grid": sharding_plan.grid_shard(host_indexes=[0]),
    "grid01": _grid_over_two_hosts,
    "replicated": sharding_plan.data_parallel(),
}


@dataclasses.dataclass
class Case:
    styles: str  # of the tables a, b and c
    means: str = ""  # the tables that take a mean
    weighted: bool = False
    pooled: bool = True
    batches: str = "even"  # or "per_rank" or "per_feature", for where their sizes differ
    silent: bool = False  # in the second step rank 1 has no ids, and receives none of a row-wise table's
    rows: dict = dataclasses.field(default_factory=ROWS.copy)
    config: dict = dataclasses.field(default_factory=dict)

    def shapes(self):
        """Every shard is DIM wide, so that all share their kernels."""
        dims = [DIM * (2 if style in ("column", "column00", "grid01") else 1) for style in self.styles.split()]
        return {name: (rows, dim) for (name, rows), dim in zip(self.rows.items(), dims, strict=True)}

    def __str__(self):
        return "-".join(str(value) for name, value in vars(self).items() if value != getattr(Case(""), name))


class Model(nn.Module):
    def __init__(self, case, device):
        super().__init__()
        tables = []
        for name, (rows, dim) in case.shapes().items():
            features = [feature for feature, table in FEATURES.items() if table == name]
            shape = {"name": name, "num_embeddings": rows, "embedding_dim": dim, "feature_names": features}
            pooling = torchrec.PoolingType.MEAN if name in case.means else torchrec.PoolingType.SUM
            bag = torchrec.EmbeddingBagConfig(**shape, pooling=pooling, **case.config) if case.pooled else None
            tables.append(bag or torchrec.EmbeddingConfig(**shape, **case.config))
        self.pooled = case.pooled
        self.sparse = (
            torchrec.EmbeddingBagCollection(tables, case.weighted, torch.device(device))
            if case.pooled
            else torchrec.EmbeddingCollection(tables, torch.device(device))
        )
        self.mix = nn.Parameter(torch.linspace(0.5, 2, DIM))  # so that TorchRec wraps the model in DDP

    def forward(self, features):
        found = self.sparse(features)
        pieces = [found[name] if self.pooled else found[name].values() for name in FEATURES]
        return torch.cat([piece.reshape(-1, DIM) for piece in pieces]) * self.mix


def initial_state(case):
    generator, kind = torch.Generator().manual_seed(1), "embedding_bags" if case.pooled else "embeddings"
    return {f"sparse.{kind}.{n}.weight": torch.randn(shape, generator=generator) for n, shape in case.shapes().items()}


def whole(case):
    model = Model(case, "cpu")
    model.load_state_dict(initial_state(case), strict=False)
    return model


def sharder(case, fused_params=None, kernel="tbe"):
    if case.pooled:
        return (ours if kernel == "tbe" else embeddingbag).EmbeddingBagCollectionSharder(fused_params)
    return (ours if kernel == "tbe" else embedding).EmbeddingCollectionSharder(fused_params)


def sharded(case, fused_params=None, kernel="tbe", prepare=None, compute_kernel="fused", positions=False):
    size, model, chosen = dist.get_world_size(), Model(case, "meta"), sharder(case, fused_params, kernel)
    if prepare:
        prepare(model.sparse)
    if positions:
        processor = PositionWeightedModuleCollection(dict.fromkeys(FEATURES, 4))
        model.sparse = FeatureProcessedEmbeddingBagCollection(model.sparse, processor)
        chosen = FeatureProcessedEmbeddingBagCollectionSharder(chosen)
    hosts_of = 1 if "grid01" in case.styles else size
    if os.environ["LOCAL_WORLD_SIZE"] != str(hosts_of):
        os.environ["LOCAL_WORLD_SIZE"], comm._INTRA_PG, comm._CROSS_PG = str(hosts_of), None, None
    styles = {name: STYLES[style] for name, style in zip(case.rows, case.styles.split(), strict=True)}
    plan = sharding_plan.construct_module_sharding_plan(model.sparse, styles, chosen, hosts_of, size, "cpu")
    for entry in plan.values():
        if entry.sharding_type != "data_parallel" and compute_kernel:
            entry.compute_kernel = compute_kernel
    model = DistributedModelParallel(model, None, CPU, ShardingPlan({"sparse": plan}), [chosen])
    inner = "sparse._embedding_bag_collection" if positions else "sparse"
    model.load_state_dict({key.replace("sparse", inner): w for key, w in initial_state(case).items()}, strict=False)
    return model


def draw(case, step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    size = B + 3 * rank if case.batches == "per_rank" else B
    bags = [1 + (t + rank + step) % B if case.batches == "per_feature" else size for t in range(len(FEATURES))]
    quiet = case.silent and step == 1
    lengths = [torch.randint(1 if quiet and rank else 4, (count,), generator=generator) for count in bags]
    limits = [case.rows[table] // 2 if quiet else case.rows[table] for table in FEATURES.values()]
    ids = torch.cat(
        [torch.randint(top, (int(n.sum()),), generator=generator) for top, n in zip(limits, lengths, strict=True)]
    )
    extra = {"weights": torch.rand(len(ids), generator=generator)} if case.weighted else {}
    if case.batches == "per_feature":
        inverse = torch.stack([torch.randint(count, (B,), generator=generator) for count in bags])
        extra.update(stride_per_key_per_rank=[[count] for count in bags], inverse_indices=(list(FEATURES), inverse))
    return torchrec.KeyedJaggedTensor(list(FEATURES), ids, lengths=torch.cat(lengths), **extra)


def _all_gather_of_any_sizes(outputs, own, group, async_op):
    """NCCL's takes pieces of unequal size, as a row-wise backward with uneven batches needs. gloo's does not."""
    outputs[dist.get_rank(group)].copy_(own)
    for rank, output in enumerate(outputs):
        work = dist.broadcast(output, group_src=rank, group=group, async_op=True)
        work.wait()
    return work


def train(model, case, steps=range(3)):
    """Returns this rank's outputs. Data-parallel tables and the dense parameter take SGD."""
    dense = torch.optim.SGD([p for _, p in in_backward_optimizer_filter(model.named_parameters())], lr=LR)
    outputs = []
    for step in steps:
        dense.zero_grad()
        outputs.append(model(draw(case, step, dist.get_rank())))
        with mock.patch.object(dist, "all_gather", _all_gather_of_any_sizes):
            outputs[-1].sin().sum().backward()
        dense.step()
        model.fused_optimizer.step()
    return outputs


def train_whole(model, case, optimizer, steps):
    """One process does every rank's work. `steps` maps a step to its number of ranks."""
    tables = dict(zip(model.sparse.parameters(), case.styles.split(), strict=True))
    fused = optimizer([weight for weight, style in tables.items() if style != "replicated"])
    dense = torch.optim.SGD([model.mix, *(w for w, style in tables.items() if style == "replicated")], lr=LR)
    outputs = []
    for step, ranks in steps.items():
        model.zero_grad()
        by_rank = [model(draw(case, step, rank)) for rank in range(ranks)]
        (sum(output.sin().sum() for output in by_rank) / ranks).backward()
        fused.step(), dense.step()
        outputs.append(by_rank[dist.get_rank() % ranks])
    return outputs


def gathered(state):
    """A nested state dict with each sharded tensor made whole."""
    if isinstance(state, dict):
        return {key: gathered(state[key]) for key in sorted(state)}
    if not hasattr(state, "local_shards"):
        return state.detach().clone()
    full = torch.zeros(state.size(), dtype=state.dtype)
    for shard in state.local_shards():
        spans = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
        full[tuple(slice(start, start + size) for start, size in spans)] = shard.tensor.detach()
    dist.all_reduce(full)
    return full


def local(optimizer):
    """This rank's share of a fused optimizer's state."""
    return {
        (key, name): [shard.tensor for shard in value.local_shards()]
        for key, entry in optimizer.state_dict()["state"].items()
        for name, value in entry.items()
    }


@contextlib.contextmanager
def our_launches():
    """Lists the op of each kernel of ours that is launched. FBGEMM's modules may not run meanwhile."""
    launches = []

    def counted(source, load=loader.load):
        function, ops = load(source), [source.op] * isinstance(source, Variant)
        return lambda *arguments: (function(*arguments), launches.extend(ops))

    theirs = "fbgemm_gpu.split_table_batched_embeddings_ops_training.{}TableBatchedEmbeddingBagsCodegen.forward".format
    never = mock.Mock(side_effect=AssertionError("FBGEMM ran"))
    with (
        mock.patch.object(loader, "load", counted),
        mock.patch.dict(lookups.plan_cache, clear=True),
        mock.patch(theirs("Split"), never),
        mock.patch(theirs("Dense"), never),
    ):
        yield launches
