import pytest
import torch
from torch._dynamo.backends.registry import lookup_backend

import deform_compat
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.draw import random_grad
from tests.export import models
from tests.support.calls import as_leaves, assert_same_bits, ran_on, run, run_with_gradients
from tests.support.processes import run_code

OPTIONS = {"kernel": (3, 5), "stride": (2, 1), "offset_scale": 1.5, "remove_center": True}


def aggregate(input, offset, mask):
    return deform_compat.deform_aggregate(
        input,
        offset,
        mask,
        kernel_size=(3, 5),
        stride=(2, 1),
        padding=1,
        groups=2,
        offset_scale=1.5,
        remove_center=True,
    )


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


def routed(call):
    """The back end that an eager call takes."""
    before = deform_compat.stats()
    run(call)
    (name,) = [k for k, n in deform_compat.stats().items() if n != before.get(k)]
    return name


def assert_same_as_eager(compiled, call, wanted=None):
    expected, expected_gradients = run_with_gradients(call, wanted=wanted)
    backend, leaves = routed(call), as_leaves(call, wanted)
    with ran_on(backend):
        output = compiled(*leaves.tensors)
        output.backward(random_grad(call))
    assert_same_bits(output.detach(), expected)
    for leaf, gradient in zip(leaves.tensors, expected_gradients):
        torch.testing.assert_close(leaf.grad, gradient)


def test_one_dynamic_graph_serves_every_size_and_follows_the_settings():
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(aggregate, fullgraph=True, dynamic=True, backend=counting)
    for batch, size, backend in ((2, (9, 13), None), (3, (14, 7), "portable"), (5, (6, 11), None)):
        deform_compat.patch(backend=backend)
        assert_same_as_eager(compiled, random_aggregate(batch=batch, size=size, **OPTIONS))
    assert len(graphs) == 1
    assert torch.ops.deform_compat.aggregate_v2.default in [
        node.target for node in graphs[0].graph.nodes
    ]


@pytest.mark.parametrize("wanted", [(True, False, False), (False, True, True)])
def test_only_the_wanted_gradients_come_back(wanted):
    compiled = torch.compile(aggregate, fullgraph=True, backend="aot_eager")
    assert_same_as_eager(compiled, random_aggregate(**OPTIONS), wanted)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(mode):
    call = random_aggregate(**OPTIONS)
    expected, backend = run(call), routed(call)
    with mode(), ran_on(backend):
        output = torch.compile(aggregate, fullgraph=True, backend="aot_eager")(*call.tensors)
    assert_same_bits(output, expected)


def test_autocast():
    model = models.build(models.Aggregating)
    results = []
    for function in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        x = models.image(model).requires_grad_()
        with torch.autocast("cpu", torch.bfloat16):
            output = function(x)
        results.append((output, *torch.autograd.grad(output.square().sum(), model.mask.weight)))
    assert results[1][0].dtype == torch.float32
    torch.testing.assert_close(*results)


def test_a_graph_that_runs_uncompiled_keeps_double_backward():
    call = as_leaves(random_aggregate(size=(3, 4), batch=1, dtype=torch.float64, **OPTIONS))
    compiled = torch.compile(aggregate, fullgraph=True, backend="eager")
    assert torch.autograd.gradgradcheck(compiled, call.tensors, fast_mode=True)


def test_wrong_sizes_are_refused_before_a_kernel_runs():
    input, offset, mask = random_aggregate(**OPTIONS).tensors
    compiled = torch.compile(aggregate, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="mask has height and width"):
        compiled(input, offset, mask[:, 1:])


@models.needs_jit
def test_a_jit_trace_holds_standard_operators_and_takes_other_sizes():
    model = models.build(models.Aggregating)
    traced = torch.jit.trace(model, models.image(model))
    assert {node.kind().split("::")[0] for node in traced.inlined_graph.nodes()} == {"aten", "prim"}
    models.assert_same_function(traced, model)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="Inductor had no disk cache of whole graphs")
@pytest.mark.slow
def test_a_graph_from_inductors_disk_cache_obeys_the_new_settings(tmp_path):
    code = """
        import sys, torch, deform_compat
        from torch._dynamo.utils import counters
        from tests.export import test_compiled_aggregate as here
        {}
        compiled = torch.compile(here.aggregate, fullgraph=True)
        here.assert_same_as_eager(compiled, here.random_aggregate(**here.OPTIONS))
        print(counters["inductor"]["fxgraph_cache_hit"] > 0, *deform_compat.stats())
    """
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    first = run_code(code.format("deform_compat.patch(backend='portable')"), env=env)
    second = run_code(code.format(""), env=env)
    assert first.stdout.split() == ["False", "portable"]
    assert second.stdout.split() == ["True", routed(random_aggregate(**OPTIONS))]
