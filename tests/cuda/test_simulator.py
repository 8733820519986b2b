"""The simulator itself, on stock torch programs and small templates."""

import contextvars
import os

import pytest
import torch
from torch import nn
from torch._inductor import config, ir, lowering
from torch._inductor.graph import GraphLowering
from torch._inductor.select_algorithm import SymbolicGridFn, TritonTemplate
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.optim.adam import adam
from torch.optim.sgd import sgd
from torch.testing import assert_close

from .cpp import check_syntax
from .memory import poisoned
from .output_code import calls, partitions
from .ptx import KernelError, Program

pytestmark = pytest.mark.usefixtures("_build_kernel")


@pytest.fixture
def gpu(simulator):
    return simulator


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 20), nn.ReLU(), nn.Linear(20, 7), nn.Sigmoid(), nn.Linear(7, 1))


@pytest.mark.slow
def test_forward_and_backward_serve_every_batch_size(gpu):
    model, reference = mlp(), mlp()
    compiled = gpu.compile(lambda x: model(x).square().sum())
    for batch in (5, 67):
        x = torch.randn(batch, 12)
        losses = compiled(x), reference(x).square().sum()
        sum(losses).backward()
        assert_close(*losses)
    assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
    assert len(gpu.codes) == 2
    assert "empty_strided_cuda" in calls(gpu.codes[0])
    assert f"{gpu.launches[0]}.run" in calls(gpu.codes[0])
    assert ".target sm_90" in gpu.ptx[gpu.launches[0]]
    assert gpu.syncs == []


def test_a_whole_training_step(gpu):
    def trainer(model):
        weights, others = list(model[0].parameters()), list(model[1:].parameters())
        means, squares = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
        steps = [torch.zeros(()) for _ in weights]
        plain = {"lr": 0.01, "weight_decay": 0, "maximize": False, "foreach": True}

        def step(x, labels):
            loss = binary_cross_entropy_with_logits(model(x), labels)
            grads = list(torch.autograd.grad(loss, weights + others))
            with torch.no_grad():
                state = means, squares, [], steps
                adam(
                    weights,
                    grads[:2],
                    *state,
                    amsgrad=False,
                    beta1=0.9,
                    beta2=0.99,
                    eps=1e-3,
                    capturable=torch.compiler.is_compiling(),
                    **plain,
                )
                sgd(others, grads[2:], [None] * 4, momentum=0, dampening=0, nesterov=False, **plain)
            return loss.detach()

        return step

    model, reference = mlp(), mlp()
    compiled, eager = gpu.compile(trainer(model), dynamic=None), trainer(reference)
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        for _ in range(3):
            batch = torch.randn(9, 12), torch.rand(9, 1)
            assert_close(compiled(*batch), eager(*batch))
    assert_close(model.state_dict(), reference.state_dict())
    assert len(gpu.codes) == 1


def test_inputs_are_mutated_and_floats_stay_dynamic(gpu):
    compiled, x = gpu.compile(lambda x, scale: x.mul_(scale)), torch.ones(40)
    for scale in (0.5, 3.0, 7.0):
        compiled(x, scale)
    assert_close(x, torch.full((40,), 10.5))
    assert (len(gpu.codes), gpu.syncs) == (1, [])


def test_maths_of_each_width(gpu):
    def maths(x, ids):
        wide, positive = x.double(), x.double().abs() + 1
        return (
            wide.exp() / positive.sqrt() + positive.log() + positive**wide,
            x.sin() + x.tanh(),
            (x * 1e-5).half(),
            (x * 3).bfloat16(),
            x.to(torch.float8_e4m3fn).float(),
            (x * 100).floor().long(),
            ids // (ids % 1000 + 1) + (ids >> 7),
        )

    inputs = torch.randn(700), torch.randint(-(2**60), 2**60, (700,))
    assert_close(gpu.compile(maths)(*inputs), maths(*inputs))


def test_reductions_scans_transposes_and_fallbacks(gpu):
    def program(x, ids):
        keys, order = ids.sort(stable=True)
        sums = x.new_zeros(50).index_add(0, ids[:70], x[:, 0])
        return x.softmax(1), x.argmax(0), x.t().contiguous() + 1, keys.cumsum(0), order, sums

    inputs = torch.randn(70, 130), torch.randint(50, (20_000,))
    assert_close(gpu.compile(program, dynamic=False)(*inputs), program(*inputs))
    assert "torch.ops.aten.sort.stable" in calls(gpu.codes[0])


def test_constants_keep_their_values(gpu):
    def program(x):
        return x[:, [0, 2, 5]] * x.new_tensor([1, 2, 3]), x + torch.tensor(list(range(20)), device=x.device)

    x = torch.randn(4, 20)
    assert_close(gpu.compile(program)(x), program(x))


def test_a_device_assertion_raises(gpu):
    compiled = gpu.compile(lambda x, ids: x[ids])
    with pytest.raises(KernelError, match="index out of bounds"):
        compiled(torch.randn(5), torch.tensor([1, 2, 9]))


def test_host_tensors_stay_there_and_split_the_graph(gpu):
    def program(x, handle, table):
        return (x.sin().cpu() + table).to(x.device).cos(), handle + 1

    inputs = torch.randn(8), torch.tensor([3]), gpu.on_host(torch.randn(8))
    assert_close(gpu.compile(program, mode="reduce-overhead")(*inputs), program(*inputs))
    assert partitions(gpu.codes[0]) == 2
    assert any(name.startswith("cpp_fused") for name in calls(gpu.codes[0]))
    assert gpu.syncs == ["blocking copy to the host", "blocking copy to the device"]


def test_reading_a_device_value_is_a_sync(gpu):
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled = gpu.compile(lambda ids, handle: ids + ids.max().item() + handle.item())
        assert compiled(torch.arange(3), torch.tensor([10])).tolist() == [12, 13, 14]
    assert gpu.syncs == ["item"]


def test_pinned_memory_is_plain_memory(gpu):
    def program(x):
        return torch.empty(x.shape, pin_memory=True).copy_(x + 1, non_blocking=True), x.to("cpu", non_blocking=True)

    x = torch.randn(6)
    assert_close(gpu.compile(program)(x), (x + 1, x))
    assert "empty_strided_cpu_pinned" in calls(gpu.codes[0])


def test_the_graph_can_be_rewritten_first(gpu):
    def sine_to_cosine(gm, example_inputs):
        (node,) = gm.graph.find_nodes(op="call_method", target="sin")
        node.target = "cos"

    x = torch.randn(8)
    assert_close(gpu.compile(lambda x: x.sin(), before=sine_to_cosine)(x), x.cos())


def test_a_backward_inherits_no_context(gpu):
    setting, seen, x = contextvars.ContextVar("setting", default="default"), [], torch.ones(1, requires_grad=True)
    setting.set("the caller's")
    x.register_hook(lambda _: seen.append(setting.get()))
    x.sum().backward()
    with torch.autograd.set_multithreading_enabled(False):
        x.sum().backward()
    assert seen == ["default", "the caller's"]


def test_a_partition_that_torch_would_not_capture_raises(gpu):
    with pytest.raises(AssertionError, match="writes to a copied input"):
        gpu.compile(lambda x: x.add_(1), mode="reduce-overhead")(torch.ones(8))


def test_buffers_start_as_garbage():
    assert poisoned((2, 3), (4, 1), torch.bfloat16).isnan().all()
    assert (poisoned((3,), (1,), torch.int32) > 2**30).all()


@SymbolicGridFn
def _grid(x, y, z, meta):
    return x, y, z


STORE_ADDRESS = """
{{def_kernel("record", "table")}}
    tl.store(record, table.to(tl.int64))
"""
SUM_ROWS = """
import triton
import triton.language as tl

@triton.jit
def load_row(address, row, WIDTH: tl.constexpr):
    return tl.load(address.to(tl.pointer_type(tl.float32)) + row * WIDTH + tl.arange(0, WIDTH))

{{def_kernel("record", "output", "counts")}}
    row = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
    total = tl.sum(load_row(tl.load(record), row, 256))
    while total > 100:
        total *= 0.5
    tl.store(output + row, total)
    tl.debug_barrier()
    tl.atomic_add(counts, 1, sem="relaxed")
    tl.atomic_max(counts + 1, row, sem="relaxed")
    tl.atomic_xchg(counts + 2, {{size("output", 0)}}, sem="relaxed")
"""


@pytest.fixture(scope="module")
def sum_rows():
    """An op of two templates. The second reaches the table through an address that the first has stored."""
    store, add = (
        TritonTemplate(name=f"simulated_{name}", grid=_grid, source=source)
        for name, source in (("store_address", STORE_ADDRESS), ("sum_rows", SUM_ROWS))
    )

    def launch(template, grid, inputs, mutated, warps):
        layout = ir.FixedLayout(inputs[0].get_device(), torch.int64, [1])
        options = {"mutated_inputs": mutated, "call_sizes": grid, "num_stages": 1, "num_warps": warps}
        return template.generate(input_nodes=inputs, layout=layout, **options).output_node().data.data

    @torch.library.custom_op("simulated::sum_rows", mutates_args=["counts"])
    def op(table: torch.Tensor, counts: torch.Tensor, keep_alive: bool) -> torch.Tensor:
        raise NotImplementedError

    op.register_fake(lambda table, counts, keep_alive: table.new_empty(table.shape[:3]))

    @lowering.register_lowering(torch.ops.simulated.sum_rows.default, type_promotion_kind=None)
    def _(table, counts, keep_alive):
        device, grid = table.get_device(), table.get_size()[:3]
        result = lowering.empty_strided(grid, None, dtype=torch.float32, device=device)
        record = lowering.empty_strided([1], None, dtype=torch.int64, device=device)
        table, counts, record, output = map(ir.ExternKernel.realize_input, (table, counts, record, result))
        launch(store, [1, 1, 1], [record, table], [record], warps=1)
        node = launch(add, grid[::-1], [record, output, counts], [output, counts], warps=8)
        if keep_alive:
            node.inputs = [*node.inputs, *ir.InputsKernel.unwrap_storage([table])]
        return result

    return op


def test_templates_with_helpers_addresses_and_atomics(gpu, sum_rows):
    table, counts = 1 + torch.rand(5, 3, 2, 256) / 4, torch.zeros(4, dtype=torch.int64)
    torch._dynamo.mark_static_address(counts)  # or torch would capture no graph that writes to it
    output = gpu.compile(lambda table, counts: sum_rows(table * 2, counts, True), mode="reduce-overhead")(table, counts)
    assert_close(output, table.sum(3) / 4)
    assert counts.tolist() == [30, 29, 5, 0]
    assert (len(gpu.launches), partitions(gpu.codes[0])) == (3, 1)


def test_a_freed_buffer_is_garbage(gpu, sum_rows):
    compiled = gpu.compile(lambda table, counts: sum_rows(table * 2, counts, False))
    assert compiled(torch.zeros(5, 3, 2, 256), torch.zeros(4, dtype=torch.int64)).isnan().any()


@pytest.mark.parametrize("aot", [False, True])
@pytest.mark.slow
def test_cpp_is_generated_and_well_formed(gpu, sum_rows, aot):
    inputs = torch.zeros(5, 3, 2, 256), torch.zeros(4, dtype=torch.int64)
    source = gpu.cpp_source(lambda table, counts: sum_rows(table + 1, counts, True), *inputs, aot=aot)
    assert "launchKernel" in source
    assert ("AOTInductorModel" in source) == aot
    check_syntax(source)


def test_malformed_cpp_is_rejected():
    with pytest.raises(AssertionError, match="undeclared"):
        check_syntax("int x = undeclared;")


def program_of(body):
    header = ".visible .entry kernel(.param .u64 address) { .reg .b32 %r<3>; .reg .b64 %rd<2>;"
    return Program(f"{header} ld.param.u64 %rd1, [address]; {body} ret; }}", warps=1, shared_bytes=0)


@pytest.mark.parametrize("instruction", ["wgmma.fence.sync.aligned;", "add.sat.s32 %r1, %r1, %r2;"])
def test_an_unknown_instruction_raises(instruction):
    with pytest.raises(NotImplementedError, match=instruction.split()[0].rstrip(";")):
        program_of(instruction)


@pytest.mark.parametrize(("address", "message"), [(0, "illegal address"), (4, "misaligned address")])
def test_a_bad_address_raises(address, message):
    with pytest.raises(KernelError, match=message):
        program_of("ld.global.v2.b32 {%r1, %r2}, [%rd1];").launch((1, 1, 1), [address])


def test_a_switch_takes_its_case():
    cases = "".join(f"CASE_{n}: st.global.b32 [%rd1], {10 + n}; ret;" for n in range(3))
    choose = "ld.global.b32 %r1, [%rd1]; bar.sync 0; TABLE: .branchtargets CASE_0, CASE_1, CASE_2; brx.idx %r1, TABLE;"
    value = torch.ones(1, dtype=torch.int32)
    program_of(choose + cases).launch((1, 1, 1), [value.data_ptr()])
    assert value.item() == 11


@pytest.mark.parametrize(("barrier", "lockstep", "total"), [("bar.sync 0;", False, 1), ("", True, 1), ("", False, 32)])
def test_a_missing_barrier_shows_except_in_lockstep(barrier, lockstep, total):
    value = torch.zeros(1, dtype=torch.int32)
    increment = program_of(f"ld.global.b32 %r1, [%rd1]; {barrier} add.s32 %r2, %r1, 1; st.global.b32 [%rd1], %r2;")
    increment.launch((1, 1, 1), [value.data_ptr()], lockstep=lockstep)
    assert value.item() == total


def test_nothing_stays_patched(gpu):
    def state():
        return torch.cuda.current_device, GraphLowering.compile_to_module, config.fx_graph_cache, dict(os.environ)

    before = state()
    gpu.compile(lambda x: x.sin())(torch.randn(8))
    assert state() == before
