"""Makes a back end wrong on purpose."""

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
        monkeypatch.setattr(target, "forward", lambda call: spoil(forward(call)))
    else:
        monkeypatch.setattr(target, "backward_with", wrong_backward)
