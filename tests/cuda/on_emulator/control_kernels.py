"""Small kernels that owe nothing to the product's, and whose right results are plain to see."""

import triton
import triton.language as tl


@triton.jit
def matrix_product(
    left,
    right,
    result,
    depth,
    left_strides: tl.constexpr,
    right_strides: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    depth_at_once: tl.constexpr,
):
    row = tl.arange(0, rows)[:, None]
    column = tl.arange(0, columns)[None, :]
    total = tl.zeros((rows, columns), tl.float32)
    for start in range(0, depth, depth_at_once):
        step = start + tl.arange(0, depth_at_once)
        left_tile = tl.load(left + row * left_strides[0] + step[None, :] * left_strides[1])
        right_tile = tl.load(right + step[:, None] * right_strides[0] + column * right_strides[1])
        total = tl.dot(left_tile, right_tile, total, input_precision="tf32")
    tl.store(result + row * columns + column, total)


@triton.jit
def transpose(source, result, side: tl.constexpr):
    """The values change threads by way of shared memory."""
    index = tl.arange(0, side)[:, None] * side + tl.arange(0, side)[None, :]
    tl.store(result + index, tl.trans(tl.load(source + index)))


@triton.jit
def add_gathered(source, places, result, count: tl.constexpr):
    """Each thread reads from its own place, and adds to the same place of the result."""
    place = tl.load(places + tl.arange(0, count))
    tl.atomic_add(result + place, tl.load(source + place), sem="relaxed")


@triton.jit(do_not_specialize=["start"])
def copy_as_if_aligned(source, result, start, count: tl.constexpr):
    index = tl.arange(0, count)
    tl.store(result + index, tl.load(source + tl.multiple_of(start + index, count)))


@triton.jit
def assemble(inputs, result, text: tl.constexpr):
    """Each thread of one warp runs the text, with its own input as $1 and its result as $0."""
    lane = tl.arange(0, 32)
    found = tl.inline_asm_elementwise(
        text, "=r,r", [tl.load(inputs + lane)], tl.int32, is_pure=False, pack=1
    )
    tl.store(result + lane, found)


@triton.jit
def take_tickets(counter, tickets, threads: tl.constexpr):
    """Each thread notes how many came before it."""
    thread = tl.arange(0, threads)
    ticket = tl.atomic_add(counter + thread * 0, 1, sem="relaxed")
    tl.store(tickets + tl.program_id(0) * threads + thread, ticket)
