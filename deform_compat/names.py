"""The tables of names: ours and other people's. Start-up reads them, so this imports nothing."""

# The folders of operators/.
OPERATORS = ("conv", "aggregate", "attention")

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
}

# Each device type's subclass of core.device.Device. The others get that class itself.
DEVICES = {
    "cpu": "cpu.device:Cpu",
    "cuda": "cuda.device:Cuda",
    "npu": "npu.device:Npu",
    **{
        name: f"portable.devices:{name.title()}"
        for name in ("mps", "xpu", "lazy", "xla", "hpu", "jax", "vulkan")
    },
}

# The words of DEFORM_COMPAT.
ON, OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
FLAGS = ("fast", "verify", "extensions", "report")
WORDS = (*ON, *OFF, *FLAGS, *[f"backend={name}" for name in BACKENDS])

# What we do with someone else's module.
SUPPLY = "supply"  # under extensions, if it is missing or does not load
FAST = "fast"  # under fast, rebind its PyTorch copy of deformable attention
GUARD = "guard"  # under extensions, rebind a function that refuses tensors off CUDA
OUTLAST = "outlast"  # it swaps torchvision's function too, so take the place back
WATCH = "watch"  # the auto-patch must be awake when it loads


class Foreign:
    """A ``module`` that begins with "*." may lie in any package."""

    def __init__(
        self, action: str, module: str, ours: str = "", function: str = "", proof: bytes = b""
    ) -> None:
        self.action, self.module = action, module
        self.ours = ours  # a file in extensions/supplied/, or an adapter in rebinding/
        self.function = function  # the one to rebind; or the autograd functions that call ours
        self.proof = proof  # anyone may use the name, but the real library has this in it
        self.ending = module.removeprefix("*.")

    def matches(self, name: str) -> bool:
        anywhere = self.ending != self.module
        return name == self.ending or (anywhere and name.endswith(f".{self.ending}"))


def _transformers(adapter: str, function: str, models: str) -> "list[Foreign]":
    modules = [f"*.transformers.models.{model}.modeling_{model}" for model in models.split()]
    return [Foreign(FAST, module, adapter, function) for module in modules]


_FALLBACK, _CORE = "multi_scale_deformable_attn_pytorch", "ms_deform_attn_core_pytorch"
_COMMON, _USUAL = "common.py", "attention.usual"
_DETECTRON2 = "*.detectron2.layers.deform_conv"

FOREIGN = (
    Foreign(
        SUPPLY, "mmcv._ext", "mmcv_ext.py", "DeformConv2dFunction ModulatedDeformConv2dFunction"
    ),
    Foreign(SUPPLY, "dcn_v2", "dcn_v2.py"),
    Foreign(SUPPLY, "_ext", _COMMON, "_DCNv2", proof=b"dcn_v2_forward"),
    Foreign(SUPPLY, "*.DCNv2", "dcn_v2_folder/__init__.py"),
    Foreign(SUPPLY, "*.DCNv2.dcn_v2", "dcn_v2.py"),
    Foreign(SUPPLY, "*.DCNv2._ext", _COMMON),
    Foreign(SUPPLY, "DCN", "dcn.py", proof=b"deform_conv_forward"),
    Foreign(SUPPLY, "*.deform_conv_ext", _COMMON),
    Foreign(SUPPLY, "*.deform_conv_cuda", _COMMON),
    Foreign(SUPPLY, "DCNv3", _COMMON, "DCNv3Function"),
    Foreign(SUPPLY, "DCNv4", "dcnv4/__init__.py"),
    Foreign(SUPPLY, "*.DCNv4.ext", "dcnv4/ext.py"),
    Foreign(SUPPLY, "MultiScaleDeformableAttention", _COMMON),
    Foreign(SUPPLY, "*.groundingdino._C", _COMMON),
    Foreign(SUPPLY, "detrex._C", _COMMON),
    *_transformers(
        "attention.method",
        "MultiScaleDeformableAttention.forward",
        "deformable_detr grounding_dino mm_grounding_dino rt_detr rf_detr lw_detr omdet_turbo "
        "pp_doclayout_v2 pp_doclayout_v3 pp_doclayout_v4",
    ),
    *_transformers(_USUAL, "multi_scale_deformable_attention", "mask2former oneformer"),
    *_transformers(
        "attention.with_points", "multi_scale_deformable_attention_v2", "rt_detr_v2 d_fine deimv2"
    ),
    Foreign(FAST, "*.mmcv.ops.multi_scale_deform_attn", _USUAL, _FALLBACK),
    Foreign(FAST, "*.groundingdino.models.GroundingDINO.ms_deform_attn", _USUAL, _FALLBACK),
    Foreign(FAST, "*.detrex.layers.multi_scale_deform_attn", _USUAL, _FALLBACK),
    Foreign(FAST, "*.dinov3.eval.segmentation.models.utils.ms_deform_attn", _USUAL, _CORE),
    Foreign(FAST, "*.ultralytics.nn.modules.utils", _USUAL, _FALLBACK),
    Foreign(FAST, "*.rfdetr.models.ops.functions.ms_deform_attn_func", "attention.rfdetr", _CORE),
    Foreign(GUARD, "*.dcn.deform_conv", "convolution.unmodulated", "deform_conv"),
    Foreign(GUARD, "*.dcn.deform_conv", "convolution.modulated", "modulated_deform_conv"),
    Foreign(GUARD, _DETECTRON2, "convolution.detectron2_unmodulated", "deform_conv"),
    Foreign(GUARD, _DETECTRON2, "convolution.modulated", "modulated_deform_conv"),
    Foreign(OUTLAST, "torchvision_npu"),
    *[Foreign(WATCH, name) for name in ("torch", "torchvision")],
    # InternImage asks these for DCNv3's version.
    *[
        Foreign(WATCH, name)
        for name in ("pkg_resources", "importlib.metadata", "importlib_metadata")
    ],
)


def foreign(action: str) -> "list[Foreign]":
    return [row for row in FOREIGN if row.action == action]
