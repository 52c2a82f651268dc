"""What is wrapped, by which function of ours, and for which callers."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from deform_compat.cuda_as import parallel, runtime, stand_ins, tensors
from deform_compat.cuda_as.callers import Caller
from deform_compat.cuda_as.wrappers import InstanceTest, Redirect


class Row(NamedTuple):
    path: str
    redirect: Redirect
    # The callers before this one get torch's original. A request for a tensor is served for all.
    least_caller: Caller = Caller.TORCH
    is_instance: InstanceTest | None = None  # Only for a class.


def _each(
    owner: str, names: str, redirect: Redirect, least_caller: Caller = Caller.TORCH
) -> list[Row]:
    return [Row(f"{owner}.{name}", redirect, least_caller) for name in names.split()]


def _targets_own(
    names: str, otherwise: Callable[..., object], least_caller: Caller = Caller.LIBRARY
) -> list[Row]:
    """Functions of ``torch.cuda`` that become the target's of the same name, if it has one."""
    return [
        Row(f"torch.cuda.{name}", runtime.own_or(name, otherwise), least_caller)
        for name in names.split()
    ]


_FACTORIES = """
    arange bartlett_window blackman_window empty empty_like empty_permuted empty_quantized
    empty_strided eye fft.fftfreq fft.rfftfreq full full_like hamming_window hann_window
    kaiser_window linspace logspace nested.nested_tensor normal ones ones_like rand rand_like
    randint randint_like randn randn_like randperm range scalar_tensor sparse_bsc_tensor
    sparse_bsr_tensor sparse_compressed_tensor sparse_coo_tensor sparse_csc_tensor
    sparse_csr_tensor tensor tril_indices triu_indices zeros zeros_like
"""
_NEW = "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros"
_TENSOR_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short"
_MEMORY_FIGURES = """
    max_memory_allocated max_memory_cached max_memory_reserved memory_allocated memory_cached
    memory_reserved
"""
_HOUSEKEEPING = """
    empty_cache init ipc_collect reset_accumulated_memory_stats reset_max_memory_allocated
    reset_max_memory_cached reset_peak_memory_stats set_per_process_memory_fraction set_stream
"""
_COLLECTIVES = """
    all_gather all_gather_into_tensor all_reduce broadcast gather reduce reduce_scatter
    reduce_scatter_tensor scatter
"""
_DDP = "torch.nn.parallel.DistributedDataParallel"
_SCATTERING = "torch.nn.parallel._functions"
_COPYING_STREAM = runtime.own_or("current_stream", stand_ins.Stream)

# A row is left out if this release of torch lacks its name.
ROWS = [
    # Making tensors.
    *_each("torch", _FACTORIES, tensors.create),
    *_each("torch.Tensor", _NEW, tensors.create),
    Row("torch.as_tensor", tensors.as_tensor),
    Row("torch.asarray", tensors.as_array),
    Row("torch.Generator", tensors.generator, Caller.LIBRARY),
    Row("torch.utils._device.DeviceContext.__init__", tensors.enter_device),
    # Moving them.
    Row("torch.Tensor.cuda", tensors.cuda),
    Row("torch._subclasses.functional_tensor.FunctionalTensor.cuda", tensors.cuda),  # To compile.
    Row("torch.Tensor.cpu", tensors.cpu),
    Row("torch.Tensor.to", tensors.to),
    Row("torch.nn.Module.to", tensors.move_module),
    Row("torch.Tensor.pin_memory", tensors.pin_memory, Caller.LIBRARY),
    # The old tensor types.
    *[
        Row(f"torch.cuda.{kind}Tensor", tensors.construct, is_instance=tensors.has_type)
        for kind in _TENSOR_TYPES.split()
    ],
    Row("torch.Tensor.type", tensors.convert),
    Row("torch.set_default_tensor_type", tensors.set_default_type),
    # Loading.
    Row("torch.serialization.default_restore_location", tensors.restore_location),
    Row("torch.UntypedStorage.cuda", tensors.move_storage),
    Row("torch.jit.load", tensors.load_script),
    # Questions about CUDA. Only the project gets our answers.
    Row("torch.cuda.is_available", runtime.is_available, Caller.PROJECT),
    Row("torch.cuda.device_count", runtime.device_count, Caller.PROJECT),
    Row("torch.distributed.is_nccl_available", runtime.is_available, Caller.PROJECT),
    *_targets_own("is_bf16_supported", stand_ins.yes, Caller.PROJECT),
    *_targets_own("get_device_name", stand_ins.get_device_name, Caller.PROJECT),
    *_targets_own("get_device_capability", stand_ins.get_device_capability, Caller.PROJECT),
    *_targets_own("get_device_properties", stand_ins.get_device_properties, Caller.PROJECT),
    # The current device.
    *_targets_own("set_device", stand_ins.set_device),
    *_targets_own("current_device", stand_ins.current_device),
    *_targets_own("device device_of stream", stand_ins.change_nothing),
    # Streams and events.
    *_targets_own("synchronize", stand_ins.synchronize),
    *_targets_own("Stream current_stream default_stream", stand_ins.Stream),
    *_targets_own("Event", stand_ins.Event),
    *_targets_own("is_current_stream_capturing", stand_ins.no),
    Row("torch.Tensor.record_stream", runtime.record_stream),
    *_each("torch.cuda.nvtx", "mark range_push range_pop", stand_ins.do_nothing),
    # Memory.
    *_targets_own(_MEMORY_FIGURES, stand_ins.zero),
    *_targets_own(_HOUSEKEEPING, stand_ins.do_nothing),
    *_targets_own("mem_get_info", stand_ins.mem_get_info),
    *_targets_own("memory_stats", stand_ins.memory_stats),
    *_targets_own("memory_summary", stand_ins.memory_summary),
    # Random numbers. A library seeds CUDA just in case, and must not restart the CPU's numbers.
    *_targets_own("manual_seed", stand_ins.manual_seed, Caller.PROJECT),
    *_targets_own("manual_seed_all", stand_ins.manual_seed_all, Caller.PROJECT),
    *_targets_own("get_rng_state", stand_ins.get_rng_state),
    *_targets_own("set_rng_state", stand_ins.set_rng_state),
    *_targets_own("get_rng_state_all", stand_ins.get_rng_state_all, Caller.PROJECT),
    *_targets_own("set_rng_state_all", stand_ins.set_rng_state_all, Caller.PROJECT),
    # More than one device or process.
    Row("torch.distributed.init_process_group", parallel.init_process_group),
    Row("torch.distributed.new_group", parallel.make_group),
    Row("torch.distributed.barrier", parallel.barrier, Caller.LIBRARY),
    *_each("torch.distributed", _COLLECTIVES, parallel.collective),
    Row(f"{_DDP}.__init__", parallel.distribute),
    Row(f"{_DDP}._passing_sync_batchnorm_handle", parallel.check_norms),
    Row("torch.nn.SyncBatchNorm.forward", parallel.normalize),
    Row("torch.nn.DataParallel.__init__", parallel.parallelize),
    Row("torch.nn.DataParallel.forward", parallel.run_in_parallel),
    Row(f"{_SCATTERING}.Scatter.apply", parallel.scatter),
    Row(f"{_SCATTERING}._get_stream", _COPYING_STREAM, Caller.LIBRARY),  # mmcv's scatter calls it.
]
