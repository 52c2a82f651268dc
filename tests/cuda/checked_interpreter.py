"""Makes Triton's interpreter check every address, truncate TF32 as a GPU does, and run faster."""

from dataclasses import replace

import numpy as np
import torch


def install(monkeypatch):
    """Returns a list, which gets the name of each kernel launched."""
    from triton.runtime import interpreter

    launched, extents, prepared_modules = [], [], set()
    launch, prepare = interpreter.GridExecutor.__call__, interpreter._patch_lang
    dtypes, find_dtype = {}, interpreter._get_np_dtype
    dot = interpreter.InterpreterBuilder.create_dot

    def recording_launch(self, *arguments, **options):
        flat = [x for one in arguments for x in (one if type(one) is tuple else [one])]
        tensors = [tensor for tensor in flat if isinstance(tensor, torch.Tensor)]
        assert all(tensor.is_contiguous() for tensor in tensors)
        extents[:] = [(t.data_ptr(), t.data_ptr() + t.numel() * t.element_size()) for t in tensors]
        launched.append(self.fn.__name__)
        prepared_modules.clear()
        with np.errstate(all="ignore"):
            return launch(self, *arguments, **options)

    def prepare_once(function):
        """The interpreter repeats this at every call of a helper, which takes most of its time."""
        if function.__module__ not in prepared_modules:
            prepared_modules.add(function.__module__)
            return prepare(function)

    def numpy_dtype(dtype):
        """The interpreter builds its whole table of dtypes for each look-up."""
        name = dtype.scalar.name
        return dtypes[name] if name in dtypes else dtypes.setdefault(name, find_dtype(dtype))

    def truncating_dot(self, left, right, total, precision, *rest):
        if precision.name == "TF32" and left.data.dtype == np.float32:
            left, right = (
                replace(side, data=(side.data.view(np.int32) & -0x2000).view(np.float32))
                for side in (left, right)
            )
        return dot(self, left, right, total, precision, *rest)

    def check_addresses(method_name, pointers_at, mask_at):
        method = getattr(interpreter.InterpreterBuilder, method_name)

        def checked(self, *arguments, **options):
            used = arguments[pointers_at].data[arguments[mask_at].data.astype(bool)]
            if used.size:
                low, high = int(used.min()), int(used.max())
                assert any(start <= low and high < end for start, end in extents), "out of range"
            return method(self, *arguments, **options)

        monkeypatch.setattr(interpreter.InterpreterBuilder, method_name, checked)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", recording_launch)
    monkeypatch.setattr(interpreter, "_patch_lang", prepare_once)
    # The interpreter computes an overflow test for each integer operation, and then ignores it.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(interpreter, "_get_np_dtype", numpy_dtype)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", truncating_dot)
    check_addresses("create_masked_load", 0, 1)
    check_addresses("create_masked_store", 0, 2)
    check_addresses("create_atomic_rmw", 1, 3)
    return launched


def shuffle_programs(monkeypatch, seed):
    """Each launch runs its programs in a random order, as a GPU may."""
    from triton.runtime import interpreter

    builder, generator = interpreter.InterpreterBuilder, np.random.default_rng(seed)
    set_dim, set_index, order = builder.set_grid_dim, builder.set_grid_idx, []

    def set_grid_dim(self, *grid):
        order[:] = generator.permutation(list(np.ndindex(*grid))).tolist()
        set_dim(self, *grid)

    monkeypatch.setattr(builder, "set_grid_dim", set_grid_dim)
    monkeypatch.setattr(builder, "set_grid_idx", lambda self, *_: set_index(self, *order.pop()))
