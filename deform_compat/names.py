"""The tables of names: ours and other people's. Start-up reads them, so this imports nothing."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

# The operators' short names.
OPERATORS = ("conv", "aggregate", "attention", "conv1d", "conv3d")

# Each back end's module, which defines a BACKEND. The {} stands for an operator's folder, and the
# back end serves the operators for which that module exists. A module with no {} serves them all.
BACKENDS = {
    "native": "native.{}",
    "cpu": "cpu.{}",
    "triton": "cuda.{}",
    "mx_driving": "npu.mx_driving.{}",
    "npu": "npu.{}",
    "grid_sample": "grid_sample.{}",
    "portable": "portable.{}",
    "cpu_fallback": "dispatch.cpu_fallback",
    "reference": "checking.reference",
}

# Each device type's subclass of core.device.Device, as "module:class".
# A device type that is not listed gets Device itself.
DEVICES = {
    "cpu": "cpu.device:Cpu",
    "cuda": "cuda.device:Cuda",
    "npu": "npu.device:Npu",
    "mps": "portable.devices:Mps",
    "xpu": "portable.devices:Xpu",
    "lazy": "portable.devices:Lazy",
    "xla": "portable.devices:Xla",
    "hpu": "portable.devices:Hpu",
    "jax": "portable.devices:Jax",
    "vulkan": "portable.devices:Vulkan",
}

# The words of DEFORM_COMPAT.
ON = ("1", "true", "yes", "on")
OFF = ("0", "false", "no", "off")
FLAGS = ("fast", "verify", "extensions", "report", "strict")
BACKEND_WORDS = tuple(f"backend={name}" for name in BACKENDS)
WORDS = ON + OFF + FLAGS + BACKEND_WORDS
CUDA_AS = "cuda_as="  # A device's name follows, or else AUTO. A plug-in's device may have any name.
AUTO = "auto"

# What we do about someone else's module. The import of any of them wakes the auto-patch.
SUPPLY = "supply"  # With ``extensions`` on, we stand in for it if it is missing or does not load.
OUTLAST = "outlast"  # It replaces torchvision's function too, so we take the place back afterwards.
WATCH = "watch"  # We only need to be awake when it loads.

# The file in extensions/supplied/ that stands in for most extensions.
COMMON = "common.py"
# The names of most compiled extensions end like this. Their imports wake the auto-patch too.
EXTENSION_ENDINGS = ("_C", "_ext", "_cuda", "_cpu", "_gpu")
PIP_BUILDER = "pip._internal.wheel_builder"  # ``pip install`` and ``pip wheel`` load this module.


class Foreign:
    """Someone else's module, and what we do about it.

    Args:
        action: ``SUPPLY``, ``OUTLAST`` or ``WATCH``.
        module: its name. One that begins with "*." may lie at the top or in any package.
        ours: the file in extensions/supplied/ that stands in for it.
        proof: for a name that anyone may use, bytes that only the real library's file contains.
    """

    def __init__(self, action: str, module: str, ours: str = COMMON, proof: bytes = b"") -> None:
        self.action = action
        self.module = module
        self.ours = ours
        self.proof = proof
        self.in_any_package = module.startswith("*.")
        self.ending = module.removeprefix("*.")

    def matches(self, name: str) -> bool:
        if name == self.ending:
            return True
        return self.in_any_package and name.endswith(f".{self.ending}")


# An extension is known by its sources: see extensions/rule.py. The ones to supply that are listed
# here are imported where no sources are to be found, or need some Python of ours too.
FOREIGN = (
    Foreign(SUPPLY, "mmcv._ext", ours="mmcv_ext.py"),
    Foreign(SUPPLY, "dcn_v2", ours="dcn_v2.py"),
    Foreign(SUPPLY, "_ext", proof=b"dcn_v2_forward"),
    Foreign(SUPPLY, "*.DCNv2", ours="dcn_v2_folder/__init__.py"),
    Foreign(SUPPLY, "*.DCNv2.dcn_v2", ours="dcn_v2.py"),
    Foreign(SUPPLY, "*.DCNv2._ext"),
    Foreign(SUPPLY, "DCN", proof=b"deform_conv_forward"),
    Foreign(SUPPLY, "*.deform_conv_ext"),
    Foreign(SUPPLY, "*.deform_conv_cuda"),
    Foreign(SUPPLY, "*.deform_conv_cpu"),
    Foreign(SUPPLY, "*.deform_pool_ext"),
    Foreign(SUPPLY, "*.deform_pool_cuda"),
    Foreign(SUPPLY, "*.deform_pool_cpu"),
    Foreign(SUPPLY, "D3D", proof=b"deform_conv_forward"),
    Foreign(SUPPLY, "*.deformable_aggregation_ext"),
    Foreign(SUPPLY, "DCNv3"),
    Foreign(SUPPLY, "DCNv4", ours="dcnv4/__init__.py"),
    Foreign(SUPPLY, "*.DCNv4.ext", ours="dcnv4/ext.py"),
    Foreign(SUPPLY, "MultiScaleDeformableAttention"),
    Foreign(SUPPLY, "*.groundingdino._C"),
    Foreign(OUTLAST, "torchvision_npu"),
    Foreign(WATCH, "torch"),
    Foreign(WATCH, "torchvision"),
    # InternImage asks these three for DCNv3's version.
    Foreign(WATCH, "pkg_resources"),
    Foreign(WATCH, "importlib.metadata"),
    Foreign(WATCH, "importlib_metadata"),
    Foreign(WATCH, PIP_BUILDER),
)

# The names under which projects keep attention in plain PyTorch: a function's, or "Class.method".
# With ``fast`` on, these are rebound in whatever module they are found.
ATTENTION_COPIES = (
    "ms_deform_attn_core_pytorch",
    "multi_scale_deformable_attn_pytorch",
    "multi_scale_deformable_attention",
    "multi_scale_deformable_attention_v2",
    "deformable_attention_core_func",
    "deformable_attention_core_func_v2",
    "MultiScaleDeformableAttention.forward",
)

# An entry point is a function of a compiled extension. A deformable one has one of these in its
# name. With ``extensions`` on, the autograd functions that call such an entry point are rebound.
ENTRY_POINTS = (
    "deform_conv",
    "ms_deform_attn",
    "flash_deform_attn",
    "deformable_aggregation",
    "dcn_v2_forward",
    "dcn_v2_backward",
    "dcnv3_forward",
    "dcnv3_backward",
    "dcnv4_forward",
    "dcnv4_backward",
)
# An extension is deformable if one of these is in the name of a function that it binds.
DEFORMABLE_FUNCTIONS = (
    *ENTRY_POINTS,
    "deform_psroi",
    "deform_roi",
    "dcn_v2_psroi",
    "def_roi_align",
)
# We supply these entry points too, with first derivatives only.
OTHER_ENTRY_POINTS = ("roi_pool", "roi_align", "sigmoid_focal")


def any_is_deformable(function_names: "Iterable[str]") -> bool:
    return any(part in name for name in function_names for part in DEFORMABLE_FUNCTIONS)


def row_for(module_name: str) -> "Foreign | None":
    """The row of ``FOREIGN`` under which that module is supplied."""
    return next((row for row in foreign(SUPPLY) if row.matches(module_name)), None)


def foreign(action: str) -> "list[Foreign]":
    """The rows of ``FOREIGN`` with that action."""
    return [row for row in FOREIGN if row.action == action]
