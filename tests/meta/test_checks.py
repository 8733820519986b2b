import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tbe_inductor as tbe
from tbe_inductor import errors
from tbe_inductor.meta import info_B_num_bits

from ..rig import Rig


@pytest.mark.parametrize(("T", "bits"), [(1, 31), (2, 30), (3, 30), (32, 26), (63, 26), (64, 25), (127, 25)])
def test_info_B_num_bits_depends_on_T_alone(T, bits):
    assert info_B_num_bits(T) == bits


def huge(size, device="cpu"):
    return torch.zeros(1, dtype=torch.int32, device=device).expand(size)


def test_a_batch_size_that_does_not_fit_is_refused():
    bags = tbe.EmbeddingBags([tbe.Table(2, 1)], features={str(t): "0" for t in range(64)}, device="meta")
    assert bags(huge(0, "meta"), huge(64 * (2**25 - 1) + 1, "meta")).shape == (2**25 - 1, 64)
    with pytest.raises(errors.ShapeError, match=r"33554432 does not fit.*info_B_num_bits = 25.*limit is 33554431"):
        bags(huge(0, "meta"), huge(64 * 2**25 + 1, "meta"))
    with pytest.raises(errors.ShapeError, match="33554432 does not fit"):
        bags(huge(0, "meta"), huge(2**25 + 1, "meta"), batch_sizes=[[2**24, 2**24]] + [[0, 0]] * 63)


def test_too_many_ids_are_refused_before_anything_is_allocated():
    with pytest.raises(errors.ShapeError, match="2147483648 ids, and the limit is 2147483647"):
        Rig().module(huge(2**31), huge(4))


@pytest.mark.parametrize(
    ("call", "what"),
    [
        (lambda bags: bags(huge(0), huge(2**31)), "offsets"),
        (lambda bags: bags(huge(2**31), huge(2), torch.ones(1).half().expand(2**31)), "ids"),
        (lambda bags: bags.pack({"0": (huge(2**31), torch.tensor([2**31]))}), "ids"),
        (lambda bags: bags.pack({"0": (huge(0), huge(2**31 - 1))}), "offsets"),
        (lambda _: tbe.quantize(torch.nn.EmbeddingBag(2, 4096), "fp16")(huge(1), huge(2**31)), "offsets"),
    ],
)
def test_too_large_a_batch_is_refused_before_it_is_copied(call, what):
    bags = tbe.EmbeddingBags([tbe.Table(2, 4096)])
    refusal = pytest.raises(errors.ShapeError, match=f"2147483648 {what}, and the limit is 2147483647")
    with NoLargeTensor(), refusal:
        call(bags)


class NoLargeTensor(TorchDispatchMode):
    """Fails where the machine might otherwise run out of memory."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        sizes = [leaf.numel() for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        assert op.namespace == "tbe_inductor" or max(sizes, default=0) < 2**30, op
        return op(*args, **kwargs or {})


def test_unbacked_sizes_pass_without_a_guard():
    environment = ShapeEnv()
    with FakeTensorMode(shape_env=environment), torch.no_grad():
        bags = tbe.EmbeddingBags([tbe.Table(9, 4), tbe.Table(9, 3)])
        N, B = environment.create_unbacked_symint(), environment.create_unbacked_symint()
        torch._check(N >= 0)
        torch._check(B >= 0)
        output = bags(torch.empty(N, dtype=torch.int64), torch.empty(2 * B + 1, dtype=torch.int32), torch.empty(N))
    assert output.shape[0].node.expr == B.node.expr
    assert output.shape[1] == 7
    assert not environment.guards


IDS, OFFSETS = torch.tensor([0, 1, 2]), torch.tensor([0, 1, 2, 3])


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "message"),
    [
        ((IDS.float(), OFFSETS), {}, TypeError, "indices is float32, but must be int32 or int64"),
        ((IDS, OFFSETS.short()), {}, TypeError, "offsets is int16"),
        (([0, 1, 2], OFFSETS), {}, TypeError, "indices must be a tensor"),
        ((IDS[None], OFFSETS), {}, ValueError, r"indices has shape \(1, 3\), but must be 1-D"),
        ((IDS, OFFSETS[:3]), {}, ValueError, r"offsets has 3 entries, but needs T \* B \+ 1 for T = 3"),
        ((IDS, OFFSETS[:0]), {}, ValueError, "offsets has 0 entries"),
        ((IDS, OFFSETS.to("meta")), {}, ValueError, "offsets is on meta, but the lookup is on cpu"),
        ((IDS, OFFSETS, torch.ones(2)), {}, ValueError, "2 per_sample_weights for 3 ids"),
        ((IDS, OFFSETS, IDS), {}, TypeError, "per_sample_weights must be a floating-point tensor"),
        ((IDS, OFFSETS), {"batch_sizes": [[1], [1], [2]]}, ValueError, "adds up to 4 bags"),
        ((IDS, OFFSETS), {"batch_sizes": [[1], [-1], [3]]}, ValueError, r"batch_sizes\[1\]\[0\] is -1 for table 'b'"),
        ((IDS, OFFSETS), {"batch_sizes": [[1], [2]]}, ValueError, "needs 3 rows"),
        ((IDS, OFFSETS), {"batch_sizes": [1, 1, 1]}, TypeError, "a list for each feature"),
        ((IDS, OFFSETS, torch.ones(3)), {"feature_requires_grad": [1, 0]}, ValueError, "needs 3 flags"),
    ],
)
def test_malformed_arguments_get_a_named_error(arguments, keywords, error, message):
    with pytest.raises(error, match=message) as caught:
        Rig().module(*arguments, **keywords)
    assert isinstance(caught.value, tbe.Error)


def test_a_compiled_call_checks_sizes_at_run_time():
    rig = Rig(compiled=True).attach()
    rig.train(rig.draw())
    with pytest.raises(errors.OffsetsError, match="offsets has 9 entries"):
        rig.forward(torch.zeros(40, dtype=torch.int64), torch.arange(9) * 5, None)


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (torch.zeros(5, 12), r"Table 'a' has shape \(5, 12\), but must have shape \(23, 12\)"),
        (torch.zeros(12, 23).T, "Table 'a' has strides"),
        (torch.zeros(23, 12, dtype=torch.float64), "Table 'a' is float64"),
    ],
)
def test_a_table_that_was_swapped_for_a_misfit_is_never_read(replacement, message):
    rig = Rig()
    rig.run(rig.draw())
    rig.module.tables["a"].weight.data = replacement
    with pytest.raises(tbe.Error, match=message):
        rig.run(rig.draw())


def test_a_table_that_shrinks_at_the_same_address_is_never_read():
    rig = Rig()
    rig.run(rig.draw())
    weight = rig.module.tables["a"].weight
    weight.data = weight.data[:5]
    with pytest.raises(errors.ShapeError, match="Table 'a' has shape"):
        rig.run(rig.draw())
