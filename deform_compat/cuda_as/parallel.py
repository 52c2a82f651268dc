"""Process groups, the two data-parallel wrappers and synchronised batch norm.

There are three kinds of target. The CPU has gloo. An accelerator may have a back end of its own,
such as Ascend's hccl. The rest have none: their collectives go through the CPU's memory, and
``DistributedDataParallel``, which does its own in C++, runs there with one rank only.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor, distributed, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_flatten, tree_unflatten

from deform_compat.cuda_as import target
from deform_compat.cuda_as.target import means_cuda, translated
from deform_compat.cuda_as.wrappers import Original

_GLOO = "gloo"


def _backend_of_target() -> str:
    backend: str = distributed.Backend.default_device_backend_map.get(target.current().type, _GLOO)
    return backend


def _has_a_backend_of_its_own() -> bool:
    return _backend_of_target() != _GLOO


def _goes_through_the_host(tensor: object) -> bool:
    if not isinstance(tensor, Tensor) or tensor.is_cpu:
        return False
    return tensor.device.type == target.current().type and not _has_a_backend_of_its_own()


# Process groups.


def init_process_group(
    original: Original, /, backend: str | None = None, *args: object, **kwargs: object
) -> object:
    """With no back end named, a build of torch for CUDA reaches for nccl."""
    return make_group(original, backend or "nccl", *args, **kwargs)


def make_group(original: Original, /, *args: object, **kwargs: object) -> object:
    call = inspect.signature(original).bind(*args, **kwargs)
    given = call.arguments
    if "nccl" in str(given.get("backend")).lower():
        is_by_device = ":" in given["backend"]  # As in "cpu:gloo,cuda:nccl".
        given["backend"] = _backend_of_target()
        if is_by_device and _has_a_backend_of_its_own():
            given["backend"] = f"cpu:{_GLOO},{target.current().type}:{_backend_of_target()}"
        given.pop("pg_options", None)  # They are nccl's.
    if means_cuda(given.get("device_id")):
        given["device_id"] = translated(given["device_id"]) if _has_a_backend_of_its_own() else None
    return original(*call.args, **call.kwargs)


def barrier(original: Original, /, *args: object, **kwargs: object) -> object:
    """With no ids, torch waits on the machine's accelerator, which gloo may not serve."""
    if _has_a_backend_of_its_own():
        return original(*args, **kwargs)
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    nothing = torch.zeros(1, device="cpu")
    return distributed.all_reduce(
        nothing, group=given.get("group"), async_op=given.get("async_op", False)
    )


def collective(original: Original, /, *args: object, **kwargs: object) -> object:
    """Such as ``all_reduce``. Through the host, it is complete when it returns."""
    values, layout = tree_flatten((args, kwargs))
    if not any(map(_goes_through_the_host, values)):
        return original(*args, **kwargs)
    on_host = [value.detach().cpu() if _goes_through_the_host(value) else value for value in values]
    host_args, host_kwargs = tree_unflatten(on_host, layout)
    work = original(*host_args, **host_kwargs)
    if work is not None:
        work.wait()
    for value, result in zip(values, on_host):
        # An input that is written to would look changed to autograd.
        if value is not result and not torch.equal(value.detach().cpu(), result):
            value.detach().copy_(result)
    return work


# DistributedDataParallel.


def distribute(
    original: Original,
    wrapper: DistributedDataParallel,
    /,
    module: nn.Module,
    device_ids: Sequence[object] | None = None,
    output_device: object = None,
    *args: object,
    **kwargs: object,
) -> None:
    parameter = next(module.parameters(), None)
    if parameter is not None and not parameter.is_cpu and _has_a_backend_of_its_own():
        devices = None if device_ids is None else [translated(device) for device in device_ids]
        original(wrapper, module, devices, translated(output_device), *args, **kwargs)
        return
    if _goes_through_the_host(parameter):
        # torch's set-up runs on the CPU, for a module that is then exchanged for the real one.
        placeholder = nn.ParameterList([torch.zeros(1, device="cpu")])
        original(wrapper, placeholder, None, None, *args, **kwargs)
        _run_alone(wrapper, module)
    else:
        original(wrapper, module, None, None, *args, **kwargs)
    if device_ids and parameter is not None:
        # torch refuses ids for such a device, but they are what makes the wrapper move its input.
        wrapper.device_type = parameter.device.type
        wrapper.device_ids = [parameter.device.index or 0]
        wrapper.use_side_stream_for_tensor_copies = False


def _run_alone(wrapper: DistributedDataParallel, module: nn.Module) -> None:
    """One rank has nothing to exchange, so it stays under ``no_sync`` for good."""
    ranks = distributed.get_world_size(wrapper.process_group)
    if ranks > 1:
        raise RuntimeError(
            f"cuda_as: torch has no distributed back end for {target.current().type}, so it cannot "
            f"average gradients over {ranks} ranks there. Run one rank, or use cuda_as=cpu."
        )
    wrapper.module = module
    wrapper.require_backward_grad_sync = False


def check_norms(original: Original, wrapper: DistributedDataParallel, module: object) -> None:
    """Here torch refuses any synchronised norm on a CPU. We leave that to ``normalize``."""
    if wrapper.device_type != "cpu":
        original(wrapper, module)


def normalize(original: Original, norm: nn.SyncBatchNorm, /, input: Tensor) -> object:
    is_shared = norm.training and distributed.is_available() and distributed.is_initialized()
    if not is_shared or (not input.is_cpu and _has_a_backend_of_its_own()):
        return original(norm, input)
    ranks = distributed.get_world_size(norm.process_group)
    if ranks > 1:
        raise RuntimeError(
            f"cuda_as: torch cannot synchronise a SyncBatchNorm over {ranks} ranks on "
            f"{input.device.type}. Run one rank, or use BatchNorm, which gives other results."
        )
    return _BatchNorm.forward(norm, input)


# DataParallel. It is set up as for one GPU, and so moves the module and scatters each input.
# It could skip both, but mmcv's subclasses unpack their batches as they scatter.


def parallelize(
    original: Original,
    wrapper: nn.DataParallel[nn.Module],
    /,
    module: nn.Module,
    device_ids: object = None,
    output_device: object = None,
    dim: int = 0,
) -> None:
    nn.Module.__init__(wrapper)
    wrapper.module = module.cuda()
    wrapper.dim = dim
    _use_one_device(wrapper)


def run_in_parallel(
    original: Original, wrapper: nn.DataParallel[nn.Module], /, *args: object, **kwargs: object
) -> object:
    vars(wrapper).setdefault("dim", 0)  # One that was made without a GPU has none.
    _use_one_device(wrapper)  # It may have been made before the patch, or pickled on a GPU.
    return original(wrapper, *args, **kwargs)


def _use_one_device(wrapper: nn.DataParallel[nn.Module]) -> None:
    wrapper.device_ids = [0]
    wrapper.output_device = 0
    wrapper.src_device_obj = torch.empty(0, device="cuda").device


def scatter(
    original: Original, /, devices: Sequence[object], sizes: object, dim: int, input: Tensor
) -> object:
    """``Scatter.apply``. Several GPUs are not imitated."""
    if len(devices) == 1 and means_cuda(devices[0]):
        return (input.cuda(),)
    return original(devices, sizes, dim, input)
