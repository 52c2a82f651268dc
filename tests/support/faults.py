"""Makes a back end wrong on purpose."""

from deform_compat.dispatch import repeats
from deform_compat.dispatch.routing import load_backend
from deform_compat.operators.base import OPERATORS


def plant(monkeypatch, operator, backend, result, spoil=lambda tensor: tensor * 1.05):
    """``result`` is "output", or the index of a gradient."""
    operator = OPERATORS.get(operator, operator)
    target = load_backend(operator, backend)
    forward, backward = target.forward, target.backward_with

    def wrong_backward(*arguments):
        found, name = backward(*arguments), operator.names[result]
        return found | ({name: spoil(found[name])} if name in found else {})

    if result == "output":
        _replace_forward(monkeypatch, target, lambda call: spoil(forward(call)))
    else:
        monkeypatch.setattr(target, "backward_with", wrong_backward)


def _replace_forward(monkeypatch, target, forward):
    """For repeated calls too."""
    monkeypatch.setattr(target, "forward", forward)
    monkeypatch.setattr(target, "prepared", lambda call: None)
    repeats.forget()


def _swap_axes(monkeypatch, operator, backend):
    target = load_backend(operator, backend)
    name, forward = operator.names[1 + (operator.short_name == "attention")], target.forward

    def swapped(call):
        pairs, axis = getattr(call, name), 1 if operator.module_name == "conv" else -1
        rank = max(getattr(operator, "rank", 2), 3 * (operator.short_name == "conv1d"))
        flipped = pairs.movedim(axis, -1).unflatten(-1, (-1, rank)).flip(-1).flatten(-2)
        return forward(call._replace(**{name: flipped.movedim(-1, axis)}))

    _replace_forward(monkeypatch, target, swapped)


FAULTS = {
    "swapped axes": _swap_axes,
    "no mask gradient": lambda *given: plant(*given, -1, lambda tensor: tensor * 0),
    "an error of 1%": lambda *given: plant(*given, "output", lambda tensor: tensor * 1.01),
}
