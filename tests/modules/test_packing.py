import pytest
import torch

import tbe_inductor as tbe


def test_a_deduplicated_batch_is_not_taken_for_its_samples():
    jagged = pytest.importorskip("torchrec").KeyedJaggedTensor(
        ["0"],
        torch.tensor([7, 8]),
        lengths=torch.tensor([1, 1]),
        stride_per_key_per_rank=[[2]],
        inverse_indices=(["0"], torch.tensor([[0, 1, 0]])),
    )
    bags = tbe.EmbeddingBags([tbe.Table(9, 3)])
    with pytest.raises(tbe.errors.ShapeError, match="inverse indices"):
        bags.pack(jagged)
    assert bags.pack(jagged, batch_sizes=[[2]])[1].tolist() == [0, 1, 2]
