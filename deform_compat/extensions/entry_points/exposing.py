"""Puts entry points into a supplied module, and matches each call to a signature.

``torch.compile`` traces the wrappers and the matching. When it meets them inside an autograd
function, torch 2.7 can read only functions and plain containers from their closures. That is why
they are closures and not objects, and why ``inspect`` does not bind the calls.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, cast

from deform_compat.core.tensor_kinds import viewable
from deform_compat.core.torch_state import is_compiling
from deform_compat.extensions.entry_points.facts import FACTS, EntryPoint, Facts, Kind, Table
from deform_compat.settings import state

# mmcv's plain convolution spells these parameters its own way. A keyword may have either spelling.
_USUAL_SPELLINGS = {
    "kH": "kernel_h",
    "kW": "kernel_w",
    "dH": "stride_h",
    "dW": "stride_w",
    "padH": "pad_h",
    "padW": "pad_w",
    "dilationH": "dilation_h",
    "dilationW": "dilation_w",
    "gradOutput": "grad_output",
    "gradInput": "grad_input",
    "gradOffset": "grad_offset",
    "gradWeight": "grad_weight",
}
_Result = TypeVar("_Result")
_EXPOSED = "deform_compat_entry_point"  # The attribute in which a wrapper keeps its ``Exposed``.

# From a call's number of positional arguments and its keywords, to the function for that call and
# the parameter that each argument is for. It raises a TypeError if the call fits no signature.
Match = Callable[[int, Sequence[str]], tuple[EntryPoint, list[str]]]
# Each supplied module exposes the same functions again, and reading a signature is slow.
_signature_of = functools.cache(inspect.signature)


class Exposed(NamedTuple):
    """What others may ask of a wrapper."""

    facts: Facts  # Those of its first signature. All have one kind, but their parameters differ.
    match: Match


def expose_all(namespace: dict[str, object], *tables: Table) -> None:
    """Adds the tables' entry points to a supplied module's ``globals()``."""
    namespace.update(exposed(str(namespace["__name__"]), *tables))


def exposed(module: str, *tables: Table) -> Table:
    """A wrapper for each name in the tables. Anything but an entry point is left as it is."""
    by_name: dict[str, list[EntryPoint]] = {}
    for table in tables:
        for name, function in table.items():
            signatures = by_name.setdefault(name, [])
            if function not in signatures:
                signatures.append(function)
    return {
        name: expose(function, module, name, others) if function in FACTS else function
        for name, (function, *others) in by_name.items()
    }


def expose(
    function: Callable[..., _Result], module: str, name: str, others: Sequence[EntryPoint] = ()
) -> Callable[..., _Result]:
    """A wrapper that belongs to that module under that name, as pickle and rebinding/ expect.

    ``others`` are the functions for the other signatures that the name has upstream.
    """
    facts = FACTS[function]
    functions = [function, *others]
    match = _matcher(functions, name)
    is_a_forward = facts.kind is Kind.FORWARD
    buffers: set[str] = set()
    for each in functions:
        buffers.update(FACTS[each].results, FACTS[each].tallies)

    def wrapper(*arguments: object, **keywords: object) -> object:
        # rebinding/ sets this hook, to find the autograd function that is calling. It looks within
        # a few frames of the stack, so it is called from here, and from no deeper.
        if is_a_forward and not is_compiling() and state.on_extension_forward:
            state.on_extension_forward()
        chosen, parameters = match(len(arguments), list(keywords))
        named = {}
        for parameter, value in zip(parameters, (*arguments, *keywords.values())):
            # ``viewable`` may give a copy, which would not do for a buffer.
            named[parameter] = value if parameter in buffers else viewable(value)
        return chosen(**named)

    wrapper.__module__ = module
    wrapper.__name__ = name
    wrapper.__qualname__ = name
    wrapper.__doc__ = function.__doc__
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)  # torch.compile caches by code.
    vars(wrapper)["__signature__"] = _signature_of(function)  # For help().
    vars(wrapper)[_EXPOSED] = Exposed(facts, match)
    return cast("Callable[..., _Result]", wrapper)


def exposed_by(wrapper: object) -> Exposed | None:
    """The entry point behind a function that ``expose`` made. For anything else, it is None."""
    found = getattr(wrapper, _EXPOSED, None)
    return found if isinstance(found, Exposed) else None


def usual_spelling(parameter: str) -> str:
    return _USUAL_SPELLINGS.get(parameter, parameter)


def _matcher(functions: Sequence[EntryPoint], name: str) -> Match:
    """The signatures of one name differ in their lengths, so a call fits one of them at most."""
    binders = [_binder(function) for function in functions]
    known = "".join(f"\n  {_described(function)}" for function in functions)

    def match(positional: int, keywords: Sequence[str]) -> tuple[EntryPoint, list[str]]:
        for function, bind in zip(functions, binders):
            parameters = bind(positional, keywords)
            if parameters is not None:
                return function, parameters
        count = positional + len(keywords)
        raise TypeError(f"{name} got {count} arguments, expected{known}")

    return match


def _described(function: EntryPoint) -> str:
    """A question mark follows each parameter that may be left out."""
    required = _required_by(function)
    return " ".join(name if name in required else f"{name}?" for name in _parameters_of(function))


def _binder(function: EntryPoint) -> Callable[[int, Sequence[str]], list[str] | None]:
    in_order = _parameters_of(function)
    known = set(in_order)
    required = _required_by(function)
    by_usual_spelling = {usual_spelling(parameter): parameter for parameter in in_order}

    def bind(positional: int, keywords: Sequence[str]) -> list[str] | None:
        """The parameter for each argument, or None if the call does not fit this function."""
        parameters = in_order[:positional]
        for keyword in keywords:
            parameters.append(by_usual_spelling.get(usual_spelling(keyword), keyword))
        given = set(parameters)
        each_has_its_own = len(known & given) == positional + len(keywords)
        none_is_missing = len(required - given) == 0
        return parameters if each_has_its_own and none_is_missing else None

    return bind


def _parameters_of(function: EntryPoint) -> list[str]:
    return list(_signature_of(function).parameters)


def _required_by(function: EntryPoint) -> set[str]:
    parameters = _signature_of(function).parameters.values()
    return {parameter.name for parameter in parameters if parameter.default is parameter.empty}
