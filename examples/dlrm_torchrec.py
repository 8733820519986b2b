"""Trains TorchRec's DLRM on synthetic clicks, with its tables sharded over the ranks and run by tbe-inductor.

    torchrun --nproc-per-node 2 examples/dlrm_torchrec.py

The sharder and the optimizer that it is given are all that differs from plain TorchRec.
"""

import argparse
import datetime
import os

import torch
import torch.distributed as dist
from torch import Tensor
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.models.dlrm import DLRM
from torchrec.optim.optimizers import in_backward_optimizer_filter

import tbe_inductor as tbe
from tbe_inductor.interop.torchrec import EmbeddingBagCollectionSharder

ROWS = {"user": 2000, "item": 1000, "tags": 300, "city": 50}
DIM, DENSE_FEATURES = 8, 4


def draw(size: int, appeal: dict[str, Tensor]) -> tuple[Tensor, KeyedJaggedTensor, Tensor]:
    """Dense features, ids and clicks. A click is likelier the more hidden appeal its ids have."""
    dense = torch.randn(size, DENSE_FEATURES)
    lengths = {name: torch.randint(4, (size,)) if name == "tags" else torch.ones(size).long() for name in ROWS}
    ids = {name: torch.randint(rows, (int(lengths[name].sum()),)) for name, rows in ROWS.items()}
    logits = dense[:, 0].clone()
    for name in ROWS:
        logits.index_add_(0, torch.repeat_interleave(lengths[name]), appeal[name][ids[name]])
    sparse = KeyedJaggedTensor(list(ROWS), torch.cat([*ids.values()]), lengths=torch.cat([*lengths.values()]))
    return dense, sparse, logits.sigmoid().bernoulli()


def build(device: torch.device) -> DistributedModelParallel:
    tables = [
        EmbeddingBagConfig(name=name, num_embeddings=rows, embedding_dim=DIM, feature_names=[name])
        for name, rows in ROWS.items()
    ]
    model = DLRM(EmbeddingBagCollection(tables, device=torch.device("meta")), DENSE_FEATURES, [DIM], [32, 1], device)
    sharders = [EmbeddingBagCollectionSharder({"optimizer": tbe.optim.RowwiseAdagrad, "lr": 0.1})]
    # Left to itself the planner would replicate tables as small as these.
    constraints = {name: ParameterConstraints(sharding_types=["table_wise"]) for name in ROWS}
    planner = EmbeddingShardingPlanner(Topology(dist.get_world_size(), device.type), constraints=constraints)
    plan = planner.collective_plan(model, sharders, dist.group.WORLD)
    return DistributedModelParallel(model, device=device, plan=plan, sharders=sharders)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=512, help="on each rank")
    parser.add_argument("--init-method", default="env://", help="as for torch.distributed.init_process_group")
    args = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun --nproc-per-node 2")

    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo", args.init_method, datetime.timedelta(minutes=5), ranks, rank)

    torch.manual_seed(0)
    appeal = {name: torch.randn(rows) for name, rows in ROWS.items()}
    torch.manual_seed(1 + rank)
    model = build(device)
    optimizer = torch.optim.Adam([weight for _, weight in in_backward_optimizer_filter(model.named_parameters())], 0.01)

    for step in range(1, args.steps + 1):
        dense, sparse, clicks = (part.to(device) for part in draw(args.batch_size, appeal))
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model(dense, sparse).squeeze(1), clicks)
        optimizer.zero_grad()
        loss.backward()  # the tables are updated here
        optimizer.step()
        if step in (1, args.steps) or step % 50 == 0:
            total = loss.detach()
            dist.all_reduce(total)
            if rank == 0:
                print(f"step {step:4}  loss {total / ranks:.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
