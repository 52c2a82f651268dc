"""``assert_model_matches``: runs a model up to three times, and compares the runs.

run.py           One forward and backward.
observers.py     What each run does with the model's deformable calls.
snapshot.py      Puts the model back after each run. reachable.py finds its state.
leaves.py        Takes the model's result apart.
differences.py   Compares the results of two runs.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from deform_compat.patching.switch import patched
from deform_compat.report import findings
from deform_compat.settings import state
from deform_compat.settings.state import Settings
from deform_compat.testing.differences import first_difference
from deform_compat.testing.observers import AsSetUp, Replaying, WithoutUs
from deform_compat.testing.run import ModelCall, run_once


def assert_model_matches(model: Callable[..., object], /, *args: object, **kwargs: object) -> None:
    """Runs ``model(*args, **kwargs)`` as things are set up, and as it is without this package.

    Each deformable layer is held to its dtype's tolerance. Then the two results are compared, and
    so are the gradients of all parameters and inputs that require one. A layer that cannot run
    without this package runs on the float64 reference. The model and the random states are left as
    they were.

    Randomise the layers that predict offsets first, since zero offsets hide swapped axes.

    Args:
        model: a module, one of its methods, or a function that calls one. It may return tensors
            of any shape, arrays, numbers and text, inside any containers or objects.
        args: the model's positional arguments, in whatever shapes it takes. It gets copies.
        kwargs: its keyword arguments, which are copied too.

    Raises:
        AssertionError: if anything differs, or if no deformable call reaches this package. It
            names the first layer that is wrong.
        TypeError: if ``model`` cannot be called, or if a part of its result cannot be looked into.

    Examples:
        >>> import torch, torchvision, deform_compat
        >>> from deform_compat.testing import assert_model_matches
        >>> class Block(torch.nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.offset = torch.nn.Conv2d(3, 18, kernel_size=3, padding=1)
        ...         self.deform = torchvision.ops.DeformConv2d(3, 8, kernel_size=3, padding=1)
        ...     def forward(self, image):
        ...         return self.deform(image, self.offset(image))
        >>> with deform_compat.patched(fast=True):
        ...     assert_model_matches(Block(), torch.randn(1, 3, 8, 8))
    """
    __tracebackhide__ = True  # pytest then shows the failure in the user's own test.
    if not callable(model):
        raise TypeError(f"model must be a module or a function, got {type(model).__name__}")
    model_call = ModelCall(model, args, kwargs)

    # The first run is as things are set up, and checks each deformable layer.
    first = AsSetUp()
    actual = run_once(model_call, first)
    settings = state.settings
    if not first.saw_a_call:
        advice = findings.advice(settings)
        raise AssertionError("\n  ".join(["the model made no deformable call", *advice]))
    if first.problem is not None:
        raise AssertionError(first.problem)

    # The second run is as it would be without us. If its results agree, all is well.
    with _on_the_reference(settings, fast=False):
        try:
            expected = run_once(model_call, WithoutUs())
            if first_difference(actual, expected, first.leeway()) is None:
                return
        except RuntimeError:
            pass  # The project's own function cannot run in this dtype, or on this device.

    # A right model may enlarge rounding without bound, as top-k does. The third run has none.
    replaying = Replaying(first)
    with _on_the_reference(settings, fast=settings.fast):
        expected = run_once(model_call, replaying)
        difference = first_difference(actual, expected, first.leeway())
    if replaying.problem is not None:
        raise AssertionError(replaying.problem)
    if difference is not None:
        raise AssertionError(f"{difference}, though each deformable layer is right for its inputs")


def _on_the_reference(settings: Settings, fast: bool) -> AbstractContextManager[None]:
    """It keeps the settings that the model may need in order to run at all."""
    return patched(
        fast=fast,
        backend="reference",
        verify=False,
        extensions=settings.extensions,
        cuda_as=settings.cuda_as,
    )
