"""Programs to report on: python -m tests.report.programs NAME [ARGUMENT ...]"""

import json
import os
import sys

import torch
import torchvision

import deform_compat
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.attention.samples import random_attention
from deform_compat.operators.conv.samples import random_conv
from tests.support.calls import run, run_with_gradients


def convolve(height=7, dtype=torch.float32):
    layer = torchvision.ops.DeformConv2d(2, 3, 3, padding=1).to(dtype)
    return layer(*[torch.ones(1, channels, height, 9, dtype=dtype) for channels in (2, 18)])


def every_operator():
    deform_compat.patch(verify=True)  # the program's own settings
    for count, sample in enumerate((random_conv, random_aggregate, random_attention), 2):
        for _ in range(count):
            run_with_gradients(sample())
    convolve(dtype=torch.bfloat16)
    print(json.dumps(deform_compat.stats()))


def compiled(backend):
    for sample in (random_conv, random_aggregate, random_attention):
        call = sample()
        function = torch.compile(getattr(deform_compat, call.operator.name), backend=backend)
        for _ in range(3):
            run_with_gradients(call, function)


def transformed():
    call = random_conv()

    def total(input):
        return run(call._replace(input=input)).sum()

    torch.func.grad(total)(call.input)
    torch.fx.experimental.proxy_tensor.make_fx(
        torch.func.grad(total), tracing_mode="symbolic", _allow_non_fake_inputs=True
    )(call.input)
    torch.jit.trace(total, call.input, check_trace=False)
    with torch.utils.flop_counter.FlopCounterMode(display=False):
        run_with_gradients(random_aggregate())


def blocks():
    convolve(3)
    with deform_compat.patched(report=True):
        convolve(4)
        with deform_compat.patched(backend="portable"):
            convolve(5)
    with deform_compat.patched():
        convolve(6)
    deform_compat.patch(report=True, fast=True)
    convolve(7)
    deform_compat.unpatch()
    run(random_conv())
    raise SystemExit(0)


class Images(torch.utils.data.Dataset):
    """Only the second of two workers has anything to convolve."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return convolve(5).shape if index % 2 else ()


def loader(method):
    torch.set_num_threads(1)
    convolve()
    options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": method}
    assert len(list(torch.utils.data.DataLoader(Images(), **options))) == 4


def ranks():
    if os.environ["RANK"] == "1":
        convolve()


def grouped(file):
    torch.distributed.init_process_group("gloo", f"file://{file}", rank=0, world_size=1)
    convolve()
    torch.distributed.destroy_process_group()


def without_stderr():
    convolve()
    sys.stderr.close()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
