"""Is the emulator itself right? Nothing here runs a kernel of the product's."""

import copy
import math
import re

import pytest
import torch

from tests.cuda.on_emulator import ON_EMULATOR
from tests.support.calls import assert_same_bits
from tests.support.processes import slow

pytest.importorskip("triton")

from tests.cuda.on_emulator import control_kernels as kernels

pytestmark = ON_EMULATOR
LANES = torch.arange(32, dtype=torch.int32)


def with_layout(matrix, is_transposed):
    return matrix.T.contiguous().T if is_transposed else matrix


def multiply(left, right, depth_at_once):
    """Gives the product, and the PTX that computed it."""
    rows, depth = left.shape
    columns = right.shape[1]
    result = torch.empty(rows, columns)
    in_memory_order = [factor if factor.is_contiguous() else factor.T for factor in (left, right)]
    strides = (left.stride(), right.stride())
    compiled = kernels.matrix_product[(1,)](
        *in_memory_order, result, depth, *strides, rows, columns, depth_at_once, num_stages=1
    )
    return result, compiled.asm["ptx"]


@pytest.mark.parametrize(
    ("gpu", "instruction"),
    [("sm_80", "mma.sync"), ("sm_90", "wgmma.mma_async"), ("sm_100", "tcgen05.mma")],
    indirect=["gpu"],
)
@pytest.mark.parametrize(
    ("dtype", "transposed", "rows", "columns", "depth_at_once"),
    [
        (torch.bfloat16, "left right", 64, 32, 32),
        slow(torch.float16, "", 64, 128, 64),
        slow(torch.float16, "right", 128, 16, 16),
        slow(torch.float32, "right", 64, 16, 32),
    ],
    ids=str,
)
def test_a_matrix_product_of_small_integers_is_exact(
    instruction, dtype, transposed, rows, columns, depth_at_once
):
    generator = torch.Generator().manual_seed(0)
    left = torch.randint(-4, 5, (rows, 128), generator=generator, dtype=dtype)
    right = torch.randint(-4, 5, (128, columns), generator=generator, dtype=dtype)
    left = with_layout(left, "left" in transposed)
    right = with_layout(right, "right" in transposed)
    found, ptx = multiply(left, right, depth_at_once)
    assert instruction in ptx
    assert_same_bits(found, left.float() @ right.float())


@pytest.mark.parametrize("gpu", ["sm_80"], indirect=True)
def test_tf32_drops_the_low_bits():
    just_under_two = torch.full((16, 16), 2 - 2**-12)
    found, _ = multiply(just_under_two, torch.eye(16), depth_at_once=16)
    assert (found == 2 - 2**-10).all()


def each_lane_runs(text, inputs=LANES):
    """In the text, $1 is the lane's input and $0 is its result. Both have 32 bits."""
    result = torch.empty(32, dtype=torch.int32)
    padded = torch.zeros(32, dtype=inputs.dtype)
    padded[: len(inputs)] = inputs
    kernels.assemble[(1,)](padded.view(torch.int32), result, text, num_warps=1)
    return result[: len(inputs)]


INTEGERS = torch.tensor([0, 1, -1, 7, -7, 40, 0x1280, 2**31 - 1, -(2**31)], dtype=torch.int32)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("div.s32 $0, $1, 3;", lambda n: int(n / 3)),
        ("rem.u32 $0, $1, 5;", lambda n: n % 2**32 % 5),
        ("mul.hi.s32 $0, $1, -1000000;", lambda n: n * -1000000 >> 32),
        ("mul.hi.u32 $0, $1, 1000000;", lambda n: n % 2**32 * 1000000 >> 32),
        ("shr.s32 $0, -256, $1;", lambda n: -256 >> min(n % 2**32, 32)),
        ("shl.b32 $0, 1, $1;", lambda n: 1 << n if 0 <= n < 32 else 0),
        ("min.u32 $0, $1, 9;", lambda n: min(n % 2**32, 9)),
        ("bfe.s32 $0, $1, 1, 2;", lambda n: (n >> 1 & 1) - (n >> 1 & 2)),
        (
            "prmt.b32 $0, $1, 0x55, 0x5481;",
            lambda n: 0x550000 + (n >> 7 & 1) * 0xFF00 + (n >> 8 & 255),
        ),
    ],
    ids=lambda value: value.split()[0] if isinstance(value, str) else "",
)
def test_integer_arithmetic_at_its_edges(text, expected):
    assert each_lane_runs(text, INTEGERS).tolist() == [expected(n) for n in INTEGERS.tolist()]


# Among them are ties for both half types, a subnormal, and values beyond float16 and int32.
FLOATS = torch.tensor(
    [0.0, -0.5, 2.5, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, -1e-40, 7e4, -3e9, math.inf, math.nan]
)


@pytest.mark.parametrize("gpu", ["sm_80"], indirect=True)
@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_half_types_round_as_torchs_do(name, dtype):
    found = each_lane_runs(f"cvt.rn.{name}x2.f32 $0, 0f3F800000, $1;", FLOATS)
    low, high = found.view(dtype).view(-1, 2).unbind(1)
    assert_same_bits(low, FLOATS.to(dtype))
    assert (high == 1).all()


def test_a_float_becomes_the_nearest_integer_in_range():
    expected = FLOATS.double().nan_to_num(0).floor().clamp(-(2**31), 2**31 - 1).int()
    assert_same_bits(each_lane_runs("cvt.rmi.s32.f32 $0, $1;", FLOATS), expected)


@pytest.mark.parametrize(("name", "takes_nan"), [("ne", False), ("neu", True)])
def test_only_an_unordered_comparison_holds_for_nan(name, takes_nan):
    text = f"{{ .reg .pred q; setp.{name}.f32 q, $1, 0f00000000; selp.b32 $0, 1, 0, q; }}"
    expected = (FLOATS != 0) & (~FLOATS.isnan() | takes_nan)
    assert_same_bits(each_lane_runs(text, FLOATS), expected.int())


def test_lanes_that_leave_a_loop_at_different_times_meet_again():
    """Each lane counts up to its own number, and then reads its neighbour's count."""
    text = """{
        .reg .pred more;
        .reg .b32 count;
        mov.b32 count, -1;
        again: add.s32 count, count, 1;
        setp.lt.s32 more, count, $1;
        @more bra again;
        shfl.sync.bfly.b32 $0, count, 1, 31, -1;
    }"""
    assert_same_bits(each_lane_runs(text), LANES ^ 1)


def test_the_seed_decides_the_order_of_blocks_and_of_warps(gpu):
    def first_tickets(seed):
        """For each warp of each block."""
        gpu.seed = seed
        tickets = torch.empty(5, 4, 32, dtype=torch.int32)
        kernels.take_tickets[(5,)](torch.zeros(1, dtype=torch.int32), tickets, threads=128)
        assert tickets.flatten().sort().values.tolist() == list(range(tickets.numel()))
        return tickets[..., 0]

    one, again, other = first_tickets(1), first_tickets(1), first_tickets(2)
    assert torch.equal(one, again)
    assert not torch.equal(one[:, 0].argsort(), other[:, 0].argsort())
    assert len(one.argsort(dim=1).unique(dim=0)) > 1


def altered(compiled, **attributes):
    """A copy of a compiled kernel, which Triton will load anew."""
    changed = copy.copy(compiled)
    vars(changed).update(attributes, module=None)
    return changed


class TestWhatItMustNotice:
    @pytest.mark.parametrize(
        ("text", "what"),
        [
            ("brev.b32 $0, $1;", "the instruction brev"),
            ("add.sat.s32 $0, $1, $1;", "the modifier .sat"),
            ("add.rz.f32 $0, $1, $1;", "the modifier .rz"),
            ("mov.u32 $0, %clock;", "the name %clock"),
            ("add.s32 $0, $1+4, 0;", r"the name %r\d+\+4"),
            ("{ .reg .pred q; shfl.sync.bfly.b32 $0|q, $1, 1, 31, -1; }", r"the name %r\d+\|q"),
            ("ld.shared.b32 $0, [$1+4*8];", r"the number 4\*8"),
            ("{ .reg .b32 t; { .reg .b32 t; mov.b32 $0, 0; } }", "a register that hides another"),
            # No thread would reach this one.
            ("{ mov.b32 $0, $1; bra past; brev.b32 $0, $1; past: }", "the instruction brev"),
        ],
    )
    def test_something_that_it_does_not_know(self, text, what):
        with pytest.raises(RuntimeError, match=f"the emulator does not know {what}"):
            each_lane_runs(text)

    @pytest.mark.parametrize("place", [-1, 32])
    def test_one_element_outside_a_tensor(self, place):
        source, result = torch.ones(3, 32)[1], torch.zeros(3, 32)[1]
        places = LANES.clone()
        places[5] = place
        with pytest.raises(RuntimeError, match="a global address out of range in `ld"):
            kernels.add_gathered[(1,)](source, places, result, count=32, num_warps=1)

    def test_a_misaligned_vector(self):
        source, result = torch.arange(132.0), torch.empty(128)
        kernels.copy_as_if_aligned[(1,)](source, result, 4, count=128, num_warps=1)
        assert_same_bits(result, source[4:])
        with pytest.raises(RuntimeError, match="a misaligned address"):
            kernels.copy_as_if_aligned[(1,)](source, result, 1, count=128, num_warps=1)

    def test_shared_memory_that_the_launch_did_not_ask_for(self):
        with pytest.raises(RuntimeError, match="a shared address out of range"):
            each_lane_runs("ld.shared.b32 $0, [$1];", torch.full((32,), 1024, dtype=torch.int32))

    def test_a_grid_that_is_too_tall(self):
        counter, tickets = torch.zeros(2, 128, dtype=torch.int32)
        with pytest.raises(RuntimeError, match="too large a grid"):
            kernels.take_tickets[(1, 65536)](counter, tickets, threads=128)

    def test_a_barrier_that_half_a_warp_skips(self):
        text = "{ .reg .pred low; setp.lt.s32 low, $1, 16; @low bar.sync 0; mov.b32 $0, 0; }"
        with pytest.raises(RuntimeError, match="a barrier that only a part of a warp reaches"):
            each_lane_runs(text)

    def test_a_missing_barrier(self):
        source, result = torch.arange(4096.0).view(64, 64), torch.empty(64, 64)
        compiled = kernels.transpose[(1,)](source, result, side=64)
        assert_same_bits(result, source.T)
        # The cubin holds its PTX as text, where the barriers now become remarks.
        cubin = re.sub(rb"bar(?=(rier)?\.sync)", b"// ", compiled.kernel)
        altered(compiled, kernel=cubin)[(1, 1, 1)](source, result, 64)
        assert not torch.equal(result, source.T)


class TestItsCounts:
    @pytest.fixture(autouse=True)
    def _counting(self, gpu):
        gpu.counts_costs = True

    @pytest.mark.parametrize(
        ("start", "step", "sectors"), [(0, 1, 4), (1, 1, 5), (0, 2, 8), (0, 8, 32), (3, 0, 1)]
    )
    def test_sectors_and_atomics(self, gpu, start, step, sectors):
        """Two blocks do the same. A sector holds eight of these floats."""
        source, result = torch.ones(2, 256)
        kernels.add_gathered[(2,)](source, start + step * LANES, result, count=32, num_warps=1)
        traffic = gpu.launches[0].traffic
        assert traffic["source"].loaded_sectors == 2 * sectors
        assert traffic["result"].atomic_sectors == 2 * sectors
        assert traffic["result"].atomics == 2 * 32

    def test_stores(self, gpu):
        kernels.copy_as_if_aligned[(1,)](*torch.ones(2, 128), 0, count=128, num_warps=1)
        assert gpu.launches[0].traffic["result"].stored_sectors == 128 // 8

    @pytest.mark.parametrize(
        ("load", "step", "passes", "conflicts"),
        [
            ("ld.shared.b32 $0", 4, 1, 0),
            ("ld.shared.b32 $0", 0, 1, 0),  # All lanes share one word.
            ("ld.shared.b32 $0", 8, 2, 1),
            ("ld.shared.b32 $0", 128, 32, 31),
            ("ld.shared.v2.b32 {$0, _}", 8, 2, 0),
            ("ld.shared.v4.b32 {$0, _, _, _}", 16, 4, 0),
            ("ld.shared.v4.b32 {$0, _, _, _}", 32, 8, 4),  # Each quarter needs a second pass.
            ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {$0}", 16, 1, 0),
            ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {$0}", 128, 8, 7),
        ],
    )
    def test_bank_conflicts(self, gpu, load, step, passes, conflicts):
        text = f"{load}, [$1];"
        result = torch.empty_like(LANES)
        addresses = 1024 + step * LANES  # The emulator's shared memory begins there.
        compiled = kernels.assemble.warmup(addresses, result, text, grid=(1,), num_warps=1)
        warps, blocks_in_cluster, _shared_bytes, *rest = compiled.packed_metadata
        with_memory = altered(compiled, packed_metadata=(warps, blocks_in_cluster, 4096, *rest))
        with_memory[(1, 1, 1)](addresses, result, text)
        counted = gpu.launches[0].shared
        assert (counted.passes, counted.bank_conflicts) == (passes, conflicts)
