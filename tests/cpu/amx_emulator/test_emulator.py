"""The emulator's own controls. None of them runs the kernel."""

import ctypes
import math
import signal
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.cpu.amx_emulator import SOURCES, AmxEmulator, AmxFault
from tests.support.calls import assert_same_bits
from tests.support.native import built_library, compiler_problem
from tests.support.processes import run_code

pytestmark = pytest.mark.skipif(compiler_problem() is not None, reason=str(compiler_problem()))

# These are the tiles that controls.cpp uses.
SUM, LEFT, RIGHT = 5, 3, 6
# Each has its rows, and the bytes in a row.
FITTING_SHAPES = {SUM: (2, 16), LEFT: (2, 12), RIGHT: (3, 16)}


@pytest.fixture(scope="module")
def controls_path():
    return built_library(SOURCES / "controls.cpp", "amx_controls.so")


@pytest.fixture(scope="module")
def controls(controls_path):
    return ctypes.CDLL(str(controls_path))


@pytest.fixture(scope="module")
def emulator():
    return AmxEmulator()


def configuration(shapes):
    rows, row_bytes = zip(*(shapes.get(tile, (0, 0)) for tile in range(16)))
    palette = 1
    return struct.pack("B15x16H16B", palette, *row_bytes, *rows)


def address(tensor):
    return ctypes.c_void_p(tensor.data_ptr())


def rows_of(matrix):
    """The arguments of a load or a store."""
    return address(matrix), ctypes.c_int64(matrix.stride(0) * matrix.element_size())


def shape_of(matrix):
    return len(matrix), matrix.shape[1] * matrix.element_size()


def add_product(controls, total, left, right):
    """``total += left @ right``, in tiles."""
    # A row of the right tile interleaves two rows of the matrix.
    pairs = torch.stack([right[0::2], right[1::2]], dim=-1).flatten(1)
    shapes = {SUM: shape_of(total), LEFT: shape_of(left), RIGHT: shape_of(pairs)}
    controls.configure_from_global(configuration(shapes))
    controls.load_sum(*rows_of(total))
    controls.load_left(*rows_of(left))
    controls.load_right(*rows_of(pairs))
    controls.multiply()
    controls.store_sum(*rows_of(total))


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return torch.randint(-99, 100, shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize(("rows", "depth", "columns"), [(16, 32, 16), (5, 14, 3), (1, 2, 1)])
def test_a_product_is_exact_and_stays_within_its_shape(emulator, controls, rows, depth, columns):
    left = whole_numbers(rows, depth)
    right = whole_numbers(depth, columns)
    surroundings = whole_numbers(20, 20).float()
    expected = surroundings.clone()
    expected[:rows, :columns] += left @ right
    with emulator.installed():
        add_product(controls, surroundings[:rows, :columns], left.bfloat16(), right.bfloat16())
    assert_same_bits(surroundings, expected)
    assert emulator.products == 1


def test_a_product_takes_a_subnormal_for_zero(emulator, controls):
    total = torch.zeros(1, 1)
    left = torch.full((1, 2), 2.0**-130).bfloat16()
    right = torch.full((2, 1), 2.0**100).bfloat16()
    with emulator.installed():
        add_product(controls, total, left, right)
    assert left.double().sum() > 0
    assert total.item() == 0


@pytest.mark.parametrize("way", ["tilezero", "ldtilecfg"])
def test_a_tile_is_cleared(emulator, controls, way):
    values = torch.ones(2, 4)
    with emulator.installed():
        controls.configure(configuration(FITTING_SHAPES))
        controls.load_sum(*rows_of(values))
        if way == "tilezero":
            controls.zero_sum()
        else:
            controls.configure(configuration(FITTING_SHAPES))
        controls.store_sum(*rows_of(values))
    assert not values.any()


@pytest.mark.parametrize(
    ("place", "byte", "fault"),
    [
        (0, 2, "no such palette"),
        (1, 1, "start row"),
        (15, 1, "reserved byte"),
        (32, 4, "reserved byte"),
        (63, 1, "reserved byte"),
        (16 + 2 * SUM, 68, "too large"),
        (48 + SUM, 17, "too large"),
        (48 + SUM, 0, "only one side"),
    ],
)
def test_a_wrong_configuration_faults(emulator, controls, place, byte, fault):
    wrong = bytearray(configuration(FITTING_SHAPES))
    wrong[place] = byte
    with pytest.raises(AmxFault, match=fault), emulator.installed():
        controls.configure(bytes(wrong))


@pytest.mark.parametrize(
    ("instruction", "changed_shapes", "fault"),
    [
        ("zero_sum", {SUM: (0, 0)}, "not configured"),
        ("load_sum", {SUM: (0, 0)}, "not configured"),
        ("store_sum", {SUM: (0, 0)}, "not configured"),
        ("multiply", {RIGHT: (0, 0)}, "not configured"),
        ("load_sum", {SUM: (2, 14)}, "within a value"),
        ("multiply", {LEFT: (2, 14)}, "within a value"),
        ("multiply", {LEFT: (3, 12)}, "rows do not match"),
        ("multiply", {RIGHT: (3, 20)}, "columns do not match"),
        ("multiply", {RIGHT: (4, 16)}, "depths do not match"),
        ("multiply_tile_by_itself", {}, "one tile twice"),
        ("zero_missing_tile", {}, "no such tile"),
    ],
)
def test_an_instruction_on_wrong_tiles_faults(
    emulator, controls, instruction, changed_shapes, fault
):
    values = torch.zeros(16, 16)

    def run_on_changed_shapes():
        controls.configure(configuration(FITTING_SHAPES | changed_shapes))
        getattr(controls, instruction)(*rows_of(values))

    with pytest.raises(AmxFault, match=fault), emulator.installed():
        run_on_changed_shapes()


def test_a_released_unit_faults(emulator, controls):
    def multiply_after_release():
        controls.configure(configuration(FITTING_SHAPES))
        controls.release()
        controls.multiply()

    with pytest.raises(AmxFault, match="not configured"), emulator.installed():
        multiply_after_release()


def test_each_thread_must_configure_its_own_unit(emulator, controls):
    def multiply_on_another_thread():
        controls.configure(configuration(FITTING_SHAPES))
        with ThreadPoolExecutor() as pool:
            pool.submit(controls.multiply).result()

    with pytest.raises(AmxFault, match="not configured"), emulator.installed():
        multiply_on_another_thread()


@pytest.mark.parametrize("instruction", ["load_sum", "store_sum"])
def test_a_row_outside_its_buffer_faults_under_the_sanitizer(emulator, controls, instruction):
    if not hasattr(ctypes.CDLL(None), "__asan_region_is_poisoned"):
        pytest.skip("only `python -m tests.cpu.sanitize` has AddressSanitizer")
    two_rows = torch.zeros(2, 4)

    def transfer(rows):
        with emulator.installed():
            controls.configure(configuration({SUM: (rows, 16)}))
            getattr(controls, instruction)(*rows_of(two_rows))

    transfer(rows=2)
    with pytest.raises(AmxFault, match="a row is outside its buffer"):
        transfer(rows=3)


def run_to_its_death(controls_path, code):
    """Runs the code in another process, which must end by SIGILL. This gives what it printed."""
    start = f"""
        import ctypes, faulthandler, resource
        from tests.cpu.amx_emulator import AmxEmulator

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable()
        controls = ctypes.CDLL({str(controls_path)!r})
    """
    ended = run_code(start + code, check=False)
    assert ended.returncode == -signal.SIGILL, ended.stderr
    assert "Fatal Python error: Illegal instruction" in ended.stderr
    return ended


@pytest.mark.parametrize(
    "instruction", ["multiply_integers", "load_with_hint", "convert_with_mask", "trap"]
)
def test_an_unknown_instruction_ends_the_process(controls_path, instruction):
    code = f"""
        with AmxEmulator().installed():
            controls.{instruction}()
    """
    assert "does not know the instruction" in run_to_its_death(controls_path, code).stderr


def test_the_earlier_handler_returns_after_the_block(controls_path):
    code = """
        with AmxEmulator().installed():
            controls.release()
        print("emulated", flush=True)
        controls.release()
    """
    assert run_to_its_death(controls_path, code).stdout == "emulated\n"


@pytest.mark.parametrize(
    ("instruction", "lanes"),
    [("convert_low_registers", 16), ("convert_high_registers", 16), ("convert_half_in_place", 8)],
)
def test_the_conversion_rounds_as_torch_does(emulator, controls, instruction, lanes):
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("there is no AVX-512")
    values = whole_numbers(2, 16) / 7
    ties = [1 + 2**-8, 1 + 3 * 2**-8]
    values[0, :6] = torch.tensor([*ties, math.nan, -math.inf, 3.4e38, 2.0**-130])
    expected = torch.zeros(32, dtype=torch.bfloat16)
    expected[: 2 * lanes] = values[:, :lanes].flatten()
    expected[5] = 0  # Unlike torch, the instruction takes a subnormal for zero.
    found = torch.ones_like(expected)
    with emulator.installed():
        getattr(controls, instruction)(address(values), address(found))
    assert_same_bits(found, expected)
