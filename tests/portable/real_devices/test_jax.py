"""On torchax, gradients come from JAX."""

import pytest

import deform_compat
from deform_compat.dispatch.functions import FUNCTIONS
from deform_compat.operators.calls import by_name, differentiable
from deform_compat.operators.draw import random_grad
from tests.portable.real_devices import DEVICE, on_device
from tests.support.calls import assert_close_to, ran_on, run

pytestmark = [*on_device, pytest.mark.skipif(DEVICE != "jax", reason="it needs TEST_DEVICE=jax")]
CASES = [
    pytest.param(operator, case, id=f"{operator.short_name}-{case}")
    for operator in FUNCTIONS.values()
    for case in operator.cases
    if "realistic" not in case
]


@pytest.mark.parametrize(("operator", "case"), CASES)
def test_the_output_and_every_gradient(operator, case):
    from torchax import interop

    deform_compat.patch()
    call = operator.sample(device=DEVICE, **operator.cases[case])
    grad = random_grad(call)
    leaves = {name: by_name(call)[name] for name in differentiable(call)}

    def loss(leaves):
        output = run(call._replace(**leaves))
        return (output * grad).sum(), output

    with ran_on("portable"):
        (_, output), found = interop.jax_value_and_grad(loss, {"has_aux": True})(leaves)
    assert_close_to(call, output, grad, [found.get(name) for name in operator.names])
