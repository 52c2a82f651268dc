"""Makes Triton's interpreter check every address, truncate TF32 as a GPU does, and run faster."""

from dataclasses import replace

import numpy as np
import torch

_TF32_BITS = -(1 << 13)  # TF32 lacks the low 13 bits of a float32.


def install(monkeypatch):
    """Returns a list, which gets the name of each kernel launched."""
    from triton.runtime import interpreter

    launched = []
    extents = []  # The addresses of each tensor of the current launch.
    prepared_modules = set()
    launch = interpreter.GridExecutor.__call__

    def recording_launch(self, *arguments, **options):
        tensors = _tensors_in(arguments)
        assert all(tensor.is_contiguous() for tensor in tensors)
        extents[:] = [_addresses_of(tensor) for tensor in tensors]
        launched.append(self.fn.__name__)
        prepared_modules.clear()
        with np.errstate(all="ignore"):
            return launch(self, *arguments, **options)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", recording_launch)
    builder = interpreter.InterpreterBuilder
    _check_addresses(monkeypatch, builder, "create_masked_load", extents, pointers_at=0, mask_at=1)
    _check_addresses(monkeypatch, builder, "create_masked_store", extents, pointers_at=0, mask_at=2)
    _check_addresses(monkeypatch, builder, "create_atomic_rmw", extents, pointers_at=1, mask_at=3)
    _truncate_tf32(monkeypatch, builder)
    _skip_repeated_work(monkeypatch, interpreter, prepared_modules)
    return launched


def _tensors_in(arguments):
    tensors = []
    for argument in arguments:
        items = argument if type(argument) is tuple else [argument]
        tensors += [item for item in items if isinstance(item, torch.Tensor)]
    return tensors


def _addresses_of(tensor):
    start = tensor.data_ptr()
    return range(start, start + tensor.numel() * tensor.element_size())


def _check_addresses(monkeypatch, builder, method_name, extents, pointers_at, mask_at):
    """Each access must lie within one tensor. The last two are places among the arguments."""
    method = getattr(builder, method_name)

    def checked(self, *arguments, **options):
        mask = arguments[mask_at].data.astype(bool)
        used = arguments[pointers_at].data[mask]
        if used.size:
            lowest = int(used.min())
            highest = int(used.max())
            assert any(lowest in extent and highest in extent for extent in extents), "out of range"
        return method(self, *arguments, **options)

    monkeypatch.setattr(builder, method_name, checked)


def _truncate_tf32(monkeypatch, builder):
    dot = builder.create_dot

    def truncated(operand):
        bits = operand.data.view(np.int32) & _TF32_BITS
        return replace(operand, data=bits.view(np.float32))

    def truncating_dot(self, left, right, total, precision, *rest):
        if precision.name == "TF32" and left.data.dtype == np.float32:
            left = truncated(left)
            right = truncated(right)
        return dot(self, left, right, total, precision, *rest)

    monkeypatch.setattr(builder, "create_dot", truncating_dot)


def _skip_repeated_work(monkeypatch, interpreter, prepared_modules):
    prepare = interpreter._patch_lang
    find_dtype = interpreter._get_np_dtype
    dtypes = {}

    def prepare_once(function):
        """The interpreter repeats this at every call of a helper, which takes most of its time."""
        if function.__module__ not in prepared_modules:
            prepared_modules.add(function.__module__)
            return prepare(function)

    def numpy_dtype(dtype):
        """The interpreter builds its whole table of dtypes for each look-up."""
        name = dtype.scalar.name
        if name not in dtypes:
            dtypes[name] = find_dtype(dtype)
        return dtypes[name]

    monkeypatch.setattr(interpreter, "_patch_lang", prepare_once)
    monkeypatch.setattr(interpreter, "_get_np_dtype", numpy_dtype)
    # The interpreter computes an overflow test for each integer operation, and then ignores it.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


def shuffle_programs(monkeypatch, seed):
    """Each launch runs its programs in a random order, as a GPU may."""
    from triton.runtime import interpreter

    builder = interpreter.InterpreterBuilder
    set_grid = builder.set_grid_dim
    set_program = builder.set_grid_idx
    generator = np.random.default_rng(seed)
    waiting = []

    def set_shuffled_grid(self, *grid):
        waiting[:] = generator.permutation(list(np.ndindex(*grid))).tolist()
        set_grid(self, *grid)

    def set_next_program(self, *program_in_order):
        set_program(self, *waiting.pop())

    monkeypatch.setattr(builder, "set_grid_dim", set_shuffled_grid)
    monkeypatch.setattr(builder, "set_grid_idx", set_next_program)
