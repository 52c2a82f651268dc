"""Makes an extension's function from a row: one of our bodies, and the extension's parameters."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from deform_compat.core.torch_state import is_compiling, viewable
from deform_compat.settings import state

Named = dict[str, Any]
Row = tuple[Callable[[Named], Any], str]  # a parameter that ends in "?" may be left out

_WINDOW = ("kernel", "stride", "pad", "dilation")
WINDOW, WINDOW_3D = (" ".join(f"{k}_{x}" for k in _WINDOW for x in axes) for axes in ("hw", "dhw"))
WIDTH_FIRST = "kW kH dW dH padW padH dilationW dilationH"
_WRITTEN_TO = ("output", "count", "argmax", "grad_")  # how the names of buffers begin
_SYNONYMS = {
    **{theirs: WINDOW.split()[index ^ 1] for index, theirs in enumerate(WIDTH_FIRST.split())},
    **{f"grad{name.title()}": f"grad_{name}" for name in ("output", "input", "offset", "weight")},
}


def define(namespace: dict[str, Any], **rows: Row) -> None:
    """Adds a function to a module's ``globals()`` for each row."""
    namespace.update({k: adapter(namespace["__name__"], k, *row) for k, row in rows.items()})


def adapter(module: str, name: str, body: Callable[[Named], Any], parameters: str) -> Any:
    names = [_SYNONYMS.get(word, word.rstrip("?")) for word in parameters.split()]
    optional = [name for name, word in zip(names, parameters.split()) if word.endswith("?")]
    required = [name for name in names if name not in optional]
    known, required_names = set(names), set(required)
    is_a_forward = "forward" in name
    only_read = {name for name in names if not name.startswith(_WRITTEN_TO)}
    orders = {  # for each number of arguments
        len(required) + kept: [name for name in names if name not in optional[kept:]]
        for kept in range(len(optional))
    }

    def parameters_of(positional: int, keywords: Sequence[str]) -> list[str]:
        """Our name for each argument of a call."""
        count = positional + len(keywords)
        found = orders.get(count, names)[:positional] + [_SYNONYMS.get(k, k) for k in keywords]
        if count != len(known & set(found)) or len(required_names - set(found)):
            raise TypeError(f"{name} got {count} arguments, expected {parameters}")
        return found

    def function(*arguments: Any, **keywords: Any) -> Any:
        if is_a_forward and not is_compiling() and state.on_extension_forward:
            state.on_extension_forward()
        given = zip(parameters_of(len(arguments), list(keywords)), (*arguments, *keywords.values()))
        return body({k: viewable(v) if k in only_read else v for k, v in given})

    vars(function)["parameters_of"] = parameters_of
    function.__module__, function.__name__, function.__qualname__ = module, name, name
    function.__code__ = function.__code__.replace(co_name=name)  # torch.compile caches by code
    return function


def window_of(given: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    """Kernel, stride, padding and dilation, each as (height, width), after any depth."""
    axes = "dhw" if "kernel_d" in given else "hw"
    return [tuple([given[f"{k}_{axis}"] for axis in axes]) for k in _WINDOW]


def unless_empty(tensor: Any) -> Any:
    """mmcv passes an empty vector for a tensor that is absent."""
    return None if getattr(tensor, "shape", None) == (0,) else tensor


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"{what} needs the real compiled extension. This module is deform_compat's stand-in "
        f"for it, which covers the deformable operators."
    )


def refusing(module: str, name: str) -> Callable[..., NoReturn]:
    """A function that can be imported, and raises when it is called."""
    if name.startswith("_"):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    def refuse(*arguments: Any, **options: Any) -> NoReturn:
        raise unsupported(f"{module.partition('.')[0]}'s operator {name}")

    return refuse
