"""A model with attention through each exporter, at other sizes than the traced ones."""

import pytest
import torch

import deform_compat
from deform_compat.export import lower
from deform_compat.operators import safe_gradients
from tests.export.onnx_files import count, default, legacy, runner
from tests.support.calls import ran_on


class Attends(torch.nn.Module):
    """Each pixel of two levels attends around itself."""

    def __init__(self, as_tensor):
        super().__init__()
        self.as_tensor = as_tensor
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.predict = torch.nn.Linear(4, 2 * 2 * 3 * 3)

    def forward(self, image):
        levels = image, torch.nn.functional.avg_pool2d(image, 2)
        shapes = [(level.shape[2], level.shape[3]) for level in levels]
        value = torch.cat([level.flatten(2) for level in levels], dim=2).transpose(1, 2)
        batch, pixels = value.shape[0], value.shape[1]
        predicted = self.predict(value).reshape(batch, pixels, 2, 6, 3)
        return deform_compat.deform_attention(
            value.reshape(batch, pixels, 2, 2),
            torch.tensor(shapes) if self.as_tensor else shapes,
            predicted[..., :2] + 0.5,
            predicted[..., 2].softmax(-1),
            points=[2, 4],
        )


def image(batch=2, height=6, width=8):
    return torch.rand(batch, 4, height, width, generator=torch.Generator().manual_seed(0))


needs_export = pytest.mark.skipif(torch.__version__ < "2.6", reason="torch.export is too young")


@pytest.mark.parametrize(("exporter", "opset"), [(legacy, 11), (legacy, 19), (default, 18)])
def test_onnx(exporter, opset):
    deform_compat.patch()
    model, other = Attends(as_tensor=False).eval(), image(3, 10, 7)
    output = runner(exporter(model, opset, image()))(other)
    torch.testing.assert_close(output, model(other), rtol=0, atol=2e-5)


def test_an_fx_graph_has_one_node_and_lowers():
    model = Attends(as_tensor=False)
    graph = torch.fx.symbolic_trace(model)
    assert [node.target for node in graph.graph.nodes].count(deform_compat.deform_attention) == 1
    lowered = lower(graph, (image(),))
    assert "deform" not in lowered.code
    torch.testing.assert_close(lowered(image(3, 10, 7)), model(image(3, 10, 7)))


@needs_export
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_an_exported_program(strict, as_tensor):
    if not strict and torch.__version__ < "2.7":
        pytest.skip("there, torch.tensor pins the sizes that it is given")
    model = Attends(as_tensor)
    sizes = (dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO),)
    program = torch.export.export(model, (image(),), dynamic_shapes=sizes, strict=strict)
    assert "deform_compat" not in program.graph_module.code
    torch.testing.assert_close(program.module()(image(3, 10, 7)), model(image(3, 10, 7)))


@needs_export
def test_one_compiled_graph_serves_every_size():
    deform_compat.patch(backend="portable")
    model = Attends(as_tensor=False)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(image(3, 10, 14))
    with torch._dynamo.config.patch(error_on_recompile=True), ran_on("portable"):
        output = compiled(image(5, 12, 18))
    torch.testing.assert_close(output, model(image(5, 12, 18)))


@pytest.mark.slow
def test_onnx_leaves_out_the_views_that_only_gradients_need(monkeypatch):
    deform_compat.patch()
    model = Attends(as_tensor=False).eval()
    direct = default(model, 18, image(), dynamic=False)
    by_way_of_a_program = default(torch.export.export(model, (image(),)), 18, image(), False)
    monkeypatch.setattr(safe_gradients, "_may_meet_the_trap", lambda _: False)
    without = default(model, 18, image(), dynamic=False)
    for file in (direct, by_way_of_a_program):
        for node in ("Gather", "Transpose"):
            assert count(file, node) == count(without, node)
        torch.testing.assert_close(runner(file)(image()), model(image()))
