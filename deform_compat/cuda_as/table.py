"""What is wrapped, by which function of ours, and for which callers."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from deform_compat.cuda_as import parallel, runtime, stand_ins, tensors
from deform_compat.cuda_as.callers import Caller
from deform_compat.cuda_as.wrappers import InstanceTest, Redirect

# For whom a row holds. The other callers get torch's original.
_EVERYONE = Caller.TORCH
_ALL_BUT_TORCH = Caller.LIBRARY
_THE_PROJECT = Caller.PROJECT


class Row(NamedTuple):
    path: str
    redirect: Redirect
    least_caller: Caller
    is_instance: InstanceTest | None = None  # Only for a class.


def _each(owner: str, names: str, redirect: Redirect, least_caller: Caller) -> list[Row]:
    return [Row(f"{owner}.{name}", redirect, least_caller) for name in names.split()]


def _own_or(names: str, stand_in: Callable[..., object], least_caller: Caller) -> list[Row]:
    """Names in ``torch.cuda`` that become the target's own, if it has them."""
    rows = []
    for name in names.split():
        is_instance = runtime.is_own_or(name, stand_in) if isinstance(stand_in, type) else None
        rows.append(
            Row(f"torch.cuda.{name}", runtime.own_or(name, stand_in), least_caller, is_instance)
        )
    return rows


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
_FUNCTIONAL_TENSOR = "torch._subclasses.functional_tensor.FunctionalTensor"
_COPYING_STREAM = runtime.own_or("current_stream", stand_ins.Stream)

# A row is left out if this release of torch lacks its name.
ROWS = [
    # Making tensors.
    *_each("torch", _FACTORIES, tensors.create, _EVERYONE),
    *_each("torch.Tensor", _NEW, tensors.create, _EVERYONE),
    Row("torch.as_tensor", tensors.as_tensor, _EVERYONE),
    Row("torch.asarray", tensors.as_array, _EVERYONE),
    Row("torch.Generator", tensors.generator, _ALL_BUT_TORCH),
    Row("torch.utils._device.DeviceContext.__init__", tensors.enter_device, _EVERYONE),
    # Moving them.
    Row("torch.Tensor.cuda", tensors.cuda, _EVERYONE),
    Row("torch.Tensor.to", tensors.to, _EVERYONE),
    Row("torch.Tensor.cpu", tensors.cpu, _THE_PROJECT),
    Row("torch.Tensor.pin_memory", tensors.pin_memory, _ALL_BUT_TORCH),
    Row("torch.nn.Module.to", tensors.translate_and_move, _EVERYONE),
    # A graph is compiled on tensors of this class, which has methods of its own.
    Row(f"{_FUNCTIONAL_TENSOR}.cuda", tensors.cuda, _EVERYONE),
    Row(f"{_FUNCTIONAL_TENSOR}.cpu", tensors.cpu, _EVERYONE),
    # The old tensor types. ``isinstance`` with one of them is a question about CUDA, too.
    *[
        Row(f"torch.cuda.{kind}Tensor", tensors.construct, _THE_PROJECT, tensors.has_type)
        for kind in _TENSOR_TYPES.split()
    ],
    Row("torch.Tensor.type", tensors.convert, _EVERYONE),
    Row("torch.set_default_tensor_type", tensors.set_default_type, _EVERYONE),
    # Loading.
    Row("torch.serialization.default_restore_location", tensors.restore_location, _EVERYONE),
    Row("torch.UntypedStorage.cuda", tensors.move_storage, _EVERYONE),
    Row("torch.jit.load", tensors.load_script, _EVERYONE),
    # Questions about CUDA.
    Row("torch.cuda.is_available", runtime.is_available, _THE_PROJECT),
    Row("torch.cuda.device_count", runtime.device_count, _THE_PROJECT),
    Row("torch.distributed.is_nccl_available", runtime.is_available, _THE_PROJECT),
    *_own_or("is_bf16_supported", stand_ins.yes, _THE_PROJECT),
    *_own_or("get_device_name", stand_ins.get_device_name, _THE_PROJECT),
    *_own_or("get_device_capability", stand_ins.get_device_capability, _THE_PROJECT),
    *_own_or("get_device_properties", stand_ins.get_device_properties, _THE_PROJECT),
    # Mixed precision switches itself off. This has it do so beside torch_xla or a real GPU too.
    Row("torch.cuda.amp.common.amp_definitely_not_available", stand_ins.yes, _EVERYONE),
    Row("torch.cuda.amp.GradScaler.state_dict", runtime.state_of_scaler, _THE_PROJECT),
    Row("torch.amp.GradScaler.state_dict", runtime.state_of_scaler, _THE_PROJECT),
    # The current device.
    *_own_or("set_device", stand_ins.set_device, _ALL_BUT_TORCH),
    *_own_or("current_device", stand_ins.current_device, _ALL_BUT_TORCH),
    *_own_or("device device_of stream", stand_ins.change_nothing, _ALL_BUT_TORCH),
    # Streams, events and the profiler's marks.
    *_own_or("synchronize", stand_ins.synchronize, _ALL_BUT_TORCH),
    *_own_or("Stream current_stream default_stream", stand_ins.Stream, _ALL_BUT_TORCH),
    *_own_or("Event", stand_ins.Event, _ALL_BUT_TORCH),
    *_own_or("is_current_stream_capturing", stand_ins.no, _ALL_BUT_TORCH),
    Row("torch.Tensor.record_stream", runtime.record_stream, _EVERYONE),
    *_each("torch.cuda.nvtx", "mark range_push range_pop", stand_ins.do_nothing, _EVERYONE),
    *_each("torch.cuda.profiler", "start stop", stand_ins.do_nothing, _EVERYONE),
    # Memory.
    *_own_or(_MEMORY_FIGURES, stand_ins.zero, _ALL_BUT_TORCH),
    *_own_or(_HOUSEKEEPING, stand_ins.do_nothing, _ALL_BUT_TORCH),
    *_own_or("mem_get_info", stand_ins.mem_get_info, _ALL_BUT_TORCH),
    *_own_or("memory_stats", stand_ins.memory_stats, _ALL_BUT_TORCH),
    *_own_or("memory_summary", stand_ins.memory_summary, _ALL_BUT_TORCH),
    # Random numbers. A library seeds CUDA just in case, and must not restart the CPU's numbers.
    *_own_or("manual_seed", stand_ins.manual_seed, _THE_PROJECT),
    *_own_or("manual_seed_all", stand_ins.manual_seed_all, _THE_PROJECT),
    *_own_or("initial_seed", stand_ins.initial_seed, _THE_PROJECT),
    *_own_or("get_rng_state", stand_ins.get_rng_state, _ALL_BUT_TORCH),
    *_own_or("set_rng_state", stand_ins.set_rng_state, _ALL_BUT_TORCH),
    *_own_or("get_rng_state_all", stand_ins.get_rng_state_all, _THE_PROJECT),
    *_own_or("set_rng_state_all", stand_ins.set_rng_state_all, _THE_PROJECT),
    Row("torch.random.fork_rng", runtime.fork_rng, _ALL_BUT_TORCH),
    # More than one device or process.
    Row("torch.distributed.init_process_group", parallel.init_process_group, _EVERYONE),
    Row("torch.distributed.new_group", parallel.make_group, _EVERYONE),
    Row("torch.distributed.barrier", parallel.barrier, _ALL_BUT_TORCH),
    *_each("torch.distributed", _COLLECTIVES, parallel.collective, _EVERYONE),
    Row(f"{_DDP}.__init__", parallel.distribute, _EVERYONE),
    Row(f"{_DDP}._passing_sync_batchnorm_handle", parallel.check_norms, _EVERYONE),
    Row("torch.nn.SyncBatchNorm.forward", parallel.normalize, _EVERYONE),
    Row("torch.nn.DataParallel.__init__", parallel.parallelize, _EVERYONE),
    Row("torch.nn.DataParallel.forward", parallel.run_in_parallel, _EVERYONE),
    Row(f"{_SCATTERING}.Scatter.apply", parallel.scatter, _EVERYONE),
    Row(f"{_SCATTERING}._get_stream", _COPYING_STREAM, _ALL_BUT_TORCH),  # mmcv's scatter calls it.
]
