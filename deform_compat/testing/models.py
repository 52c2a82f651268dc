"""``assert_model_matches``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from deform_compat.patching.switch import patched
from deform_compat.report import findings
from deform_compat.settings import state
from deform_compat.testing.differences import Results, first_difference
from deform_compat.testing.observers import AsSetUp, Replaying, WithoutUs
from deform_compat.testing.run import Run


def assert_model_matches(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Runs ``model(*args, **kwargs)`` as things are set up, and as it is without this package.

    Each deformable layer is held to its dtype's tolerance. Then the results are compared, and the
    gradients of all parameters and inputs that require one. A layer that cannot run without this
    package runs on the float64 reference. The model and the random states are left as they were.

    Args:
        model: a module, one of its methods, or a function that calls one.

    Raises:
        AssertionError: if anything differs, or if the model makes no deformable call.
        TypeError: if a part of the result cannot be looked into.
    """
    __tracebackhide__ = True  # for pytest
    if not callable(model):
        raise TypeError(f"model must be a module or a function, got {type(model).__name__}")

    def run(observer: AsSetUp | WithoutUs | Replaying) -> Results:
        earlier, state.observer = state.observer, observer
        try:
            return Run(observer.layers).results(model, args, kwargs)
        finally:
            state.observer = earlier

    def difference_from(expected: Results) -> str | None:
        return first_difference(actual, expected, ours.allowed, ours.rounding, not ours.has_kinks)

    ours = AsSetUp()
    actual = run(ours)
    now = state.settings
    if not ours.allowed:
        advice = findings.advice(now)
        raise AssertionError("\n  ".join(["the model made no deformable call", *advice]))
    if ours.problem:
        raise AssertionError(ours.problem)

    with patched(fast=False, extensions=now.extensions, backend="reference", verify=False):
        try:
            if not difference_from(run(WithoutUs())):
                return
        except RuntimeError:
            pass  # its own function cannot run in this dtype, or on this device

    # A right model may enlarge rounding without bound, as top-k does. So take the rounding away.
    with patched(fast=now.fast, extensions=now.extensions, backend="reference", verify=False):
        difference = difference_from(run(replay := Replaying(ours)))
    if replay.problem:
        raise AssertionError(replay.problem)
    if difference:
        raise AssertionError(f"{difference}, though each deformable layer is right for its inputs")
