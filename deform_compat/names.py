"""The tables of names: ours and other people's. Start-up reads them, so this imports nothing."""

# The operators' short names.
OPERATORS = ("conv", "aggregate", "attention", "conv1d", "conv3d")

# Each back end's module, which has a BACKEND. It serves an operator if {} can be that one's folder.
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

# Each device type's subclass of core.device.Device. The others get that class itself.
DEVICES = {"cpu": "cpu.device:Cpu", "cuda": "cuda.device:Cuda", "npu": "npu.device:Npu"}
for _name in ("mps", "xpu", "lazy", "xla", "hpu", "jax", "vulkan"):
    DEVICES[_name] = f"portable.devices:{_name.title()}"

# The words of DEFORM_COMPAT.
ON, OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
FLAGS = ("fast", "verify", "extensions", "report", "strict")
WORDS = (*ON, *OFF, *FLAGS, *[f"backend={name}" for name in BACKENDS])

# What we do with someone else's module.
SUPPLY = "supply"  # under extensions, if it is missing or does not load
OUTLAST = "outlast"  # it swaps torchvision's function too, so take the place back
WATCH = "watch"  # the auto-patch must be awake when it loads
COMMON = "common.py"


class Foreign:
    """A ``module`` that begins with "*." may lie in any package."""

    def __init__(self, action: str, module: str, ours: str = COMMON, proof: bytes = b"") -> None:
        self.action, self.module = action, module
        self.ours = ours  # a file in extensions/supplied/
        self.proof = proof  # anyone may use the name, but the real library has this in it
        self.ending = module.removeprefix("*.")

    def matches(self, name: str) -> bool:
        anywhere = self.ending != self.module
        return name == self.ending or (anywhere and name.endswith(f".{self.ending}"))


FOREIGN = (
    Foreign(SUPPLY, "mmcv._ext", "mmcv_ext.py"),
    Foreign(SUPPLY, "dcn_v2", "dcn_v2.py"),
    Foreign(SUPPLY, "_ext", proof=b"dcn_v2_forward"),
    Foreign(SUPPLY, "*.DCNv2", "dcn_v2_folder/__init__.py"),
    Foreign(SUPPLY, "*.DCNv2.dcn_v2", "dcn_v2.py"),
    Foreign(SUPPLY, "*.DCNv2._ext"),
    Foreign(SUPPLY, "DCN", "dcn.py", proof=b"deform_conv_forward"),
    *[Foreign(SUPPLY, f"*.deform_conv_{build}") for build in ("ext", "cuda", "cpu")],
    *[Foreign(SUPPLY, f"*.deform_pool_{build}") for build in ("ext", "cuda", "cpu")],
    Foreign(SUPPLY, "D3D", "d3d.py", proof=b"deform_conv_forward"),
    Foreign(SUPPLY, "*.deformable_aggregation_ext"),
    Foreign(SUPPLY, "DCNv3"),
    Foreign(SUPPLY, "DCNv4", "dcnv4/__init__.py"),
    Foreign(SUPPLY, "*.DCNv4.ext", "dcnv4/ext.py"),
    Foreign(SUPPLY, "MultiScaleDeformableAttention"),
    Foreign(SUPPLY, "*.groundingdino._C"),
    Foreign(SUPPLY, "detrex._C"),
    Foreign(SUPPLY, "*.adet._C", "project_c.py"),
    Foreign(SUPPLY, "*.maskrcnn_benchmark._C", "project_c.py"),
    Foreign(OUTLAST, "torchvision_npu"),
    *[Foreign(WATCH, name) for name in ("torch", "torchvision")],
    # InternImage asks these for DCNv3's version.
    *[
        Foreign(WATCH, name)
        for name in ("pkg_resources", "importlib.metadata", "importlib_metadata")
    ],
)

# Found in any module. Under fast, PyTorch copies of attention are rebound.
ATTENTION_COPIES = (
    "ms_deform_attn_core_pytorch",
    "multi_scale_deformable_attn_pytorch",
    "multi_scale_deformable_attention",
    "multi_scale_deformable_attention_v2",
    "deformable_attention_core_func",
    "deformable_attention_core_func_v2",
    "MultiScaleDeformableAttention.forward",
)
# Under extensions, so are autograd functions that call an entry point with such a name.
ENTRY_POINTS = (
    "deform_conv",
    "ms_deform_attn",
    "flash_deform_attn",
    "deformable_aggregation",
    *[f"{name}_{way}" for name in ("dcn_v2", "dcnv3", "dcnv4") for way in ("forward", "backward")],
)
# We supply these too, with first derivatives only.
OTHER_ENTRY_POINTS = ("roi_pool", "roi_align", "sigmoid_focal")


def foreign(action: str) -> "list[Foreign]":
    return [row for row in FOREIGN if row.action == action]
