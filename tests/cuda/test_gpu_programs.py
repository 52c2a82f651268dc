"""The package's other features on a real GPU, where they meet torch's and torchvision's kernels."""

import pytest
import torch
import torchvision

import deform_compat
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.draw import random_grad
from tests.cuda.support import needs_triton
from tests.support.calls import (
    assert_close_to,
    assert_matches_reference,
    assert_same_bits,
    ran_on,
    run,
    run_with_gradients,
)
from tests.support.processes import run_code

pytestmark = [needs_triton, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
each_operator = pytest.mark.parametrize(
    "random_call", [random_conv, random_aggregate, random_attention]
)


def test_a_bare_patch_keeps_torchvisions_bits():
    call = random_conv(device="cuda", in_channels=32, size=30)
    unpatched = run(call, torchvision.ops.deform_conv2d)
    deform_compat.patch()
    with ran_on("native"):
        assert_same_bits(run(call, torchvision.ops.deform_conv2d), unpatched)


def test_a_bare_patch_gives_float16_to_triton():
    deform_compat.patch()
    call = random_conv(device="cuda", dtype=torch.float16)
    assert_matches_reference(call, "triton", function=torchvision.ops.deform_conv2d)


@each_operator
def test_the_measured_choice_is_the_quickest_of_its_trials(random_call):
    deform_compat.patch(fast=True, verify=True)
    call = random_call(device="cuda")
    with torch.no_grad():
        run(call)
        route = run(call, deform_compat.explain)
    assert "triton" in route.times
    assert route.backend == min(route.times, key=route.times.get)


@each_operator
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_function_trains(random_call, mode):
    """The second mode records a CUDA graph in its second call, and replays it in its third."""
    torch._dynamo.reset()
    deform_compat.patch(backend="triton")
    function = getattr(deform_compat, random_call().operator.name)
    compiled = torch.compile(function, mode=mode, fullgraph=True)
    for seed in range(4):
        call = random_call(device="cuda", seed=seed)
        torch.compiler.cudagraph_mark_step_begin()
        output, gradients = run_with_gradients(call, lambda *args, **kw: compiled(*args, **kw))
        assert_close_to(call, output, random_grad(call), gradients)


def test_a_supplied_extension():
    deform_compat.patch(extensions=True, backend="triton")
    import MultiScaleDeformableAttention as extension

    call = random_attention(device="cuda")
    pixels = call.spatial_shapes.prod(dim=1)
    starts = pixels.cumsum(dim=0) - pixels
    by_level = (len(call.points), -1)
    locations = call.locations.unflatten(3, by_level)
    weights = call.weights.unflatten(3, by_level)
    arguments = (call.value, call.spatial_shapes, starts, locations, weights)
    grad = random_grad(call)
    output = extension.ms_deform_attn_forward(*arguments, 64)
    of_value, of_locations, of_weights = extension.ms_deform_attn_backward(*arguments, grad, 64)
    gradients = (of_value, None, of_locations.flatten(3, 4), of_weights.flatten(3, 4))
    assert_close_to(call, output, grad, gradients)


TRAINING = """
    import deform_compat.auto, io, torch, torchvision

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.offset = torch.nn.Conv2d(4, 18, 3)
            self.conv = torchvision.ops.DeformConv2d(4, 4, 3)

        def forward(self, images):
            return self.conv(images, self.offset(images))

    assert torch.cuda.is_available()
    torch.cuda.set_device(0)
    torch.manual_seed(0)
    model = torch.nn.DataParallel(Layer().cuda())
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.cuda.amp.GradScaler()
    for images in torch.utils.data.DataLoader(torch.rand(6, 4, 8, 8), 2, pin_memory=True):
        with torch.autocast("cuda"):
            loss = model(images.cuda(non_blocking=True)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.cuda.synchronize()
    saved = io.BytesIO()
    torch.save(loss.detach(), saved)
    saved.seek(0)
    loaded = torch.load(saved, map_location="cuda:0")
    assert loaded.isfinite()
    print(loaded.device.type, scaler.is_enabled())
"""


@pytest.mark.parametrize(("setting", "printed"), [("auto", "cuda True"), ("cpu", "cpu False")])
def test_cuda_as_beside_a_gpu(setting, printed):
    result = run_code(TRAINING, env={"DEFORM_COMPAT": f"fast,report,cuda_as={setting}"})
    assert result.stdout.strip() == printed
    assert ("left: it works here" if setting == "auto" else "sent to cpu") in result.stderr


def test_cuda_as_auto_leaves_a_forked_worker_free_to_start_cuda():
    code = """
        import deform_compat.auto, multiprocessing, torch

        def work():
            assert torch.ones(1).cuda().is_cuda

        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
        assert worker.exitcode == 0
    """
    run_code(code, env={"DEFORM_COMPAT": "cuda_as=auto"})
