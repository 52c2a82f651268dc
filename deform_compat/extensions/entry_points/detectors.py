"""What a detector needs around its deformable layers: NMS, RoIAlign, RoIPool and the focal loss.

Their names say little. Many operators are bound as ``forward``, and ``nms(dets, threshold)`` has
three meanings in mmdet alone. So a function is offered only if it is bound to the C++ function
that we know, and the kernels have the expressions that set its variant apart. A function that no
variant claims is left out, and raises when called. Only where the sources have no arithmetic at all
do the names decide.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from deform_compat.extensions.entry_points import compiling_info
from deform_compat.extensions.entry_points import maskrcnn_benchmark as maskrcnn
from deform_compat.extensions.entry_points import mmdet_detection as mmdet
from deform_compat.extensions.entry_points.facts import EntryPoint, Table
from deform_compat.extensions.sources.bindings import Bindings


class Clue(NamedTuple):
    """The code has ``lead``, and ``rest`` follows it everywhere. White space does not count."""

    lead: str
    rest: str = ""


class Bound(NamedTuple):
    name: str  # In Python.
    theirs: str  # In C++.
    ours: EntryPoint


class Variant(NamedTuple):
    functions: list[Bound]
    clues: list[Clue]
    paths: str = ""  # The clues are looked for in the files whose paths have this.
    file: str = ""  # The source that binds it, where extensions that differ share a folder.


_CPU_OVERLAP = [Clue("xx2 - xx1", ")"), Clue("ovr =", "inter / (iarea + areas[")]
_CPU_OVERLAP_PLUS_1 = [Clue("xx2 - xx1", "+ 1)"), Clue("ovr =", "inter / (iarea + areas[")]
_CPU_PAST = Clue("inter); if (ovr > threshold) suppressed")
_CPU_AT_OR_PAST = Clue("inter); if (ovr >= threshold) suppressed")
_CUDA_PAST = [Clue("return interS", "/ (Sa + Sb - interS);"), Clue(") > nms_overlap_thresh)")]
_CUDA_NMS = [Clue("max(right - left", ","), Clue("return order_t.index("), *_CUDA_PAST]
_CUDA_NMS_PLUS_1 = [Clue("max(right - left", "+ 1,"), Clue("}).sort(0, false)"), *_CUDA_PAST]
_DECAYS = [Clue("(ovr > threshold) weight = 1 - ovr;"), Clue("exp(-(ovr * ovr) / sigma);")]
_CYTHON_DECAYS = [
    Clue("max(tx1, x1)", "+ 1)"),
    Clue("if ov > iou_thr: weight = 1 - ov"),
    Clue("exp(-(ov * ov) / sigma)"),
]
_GAUSSIAN_DECAY = Clue("exp(-std::pow(ovr, 2.0) / sigma); if (s[j] < threshold)")
_ALIGN = [
    Clue("roi_end_w = offset_bottom_rois[3]", "* spatial_scale;"),
    Clue("max(roi_end_w - roi_start_w", ", (T)1.)"),
]
_ALIGN_V1 = [
    Clue("roi_end_w = (offset_bottom_rois[3]", "+ 1) * spatial_scale;"),
    Clue("roi_width = fmaxf(", "(scalar_t)roi_end_w - roi_start_w, 0.)"),
]
_ALIGN_V2 = [
    Clue("offset = aligned", "? (T)0.5 : (T)0.0;"),
    Clue("roi_end_w = offset_bottom_rois[3]", "* spatial_scale - offset;"),
]
_POOL_ROUNDED = [
    Clue("roi_end_w =", "round(offset_bottom_rois[3] * spatial_scale);"),
    Clue("max(roi_end_w - roi_start_w", "+ 1, 1)"),
]
_POOL_UNROUNDED = [
    Clue("roi_x2 =", "(offset_rois[3] + 1) * spatial_scale;"),
    Clue("bin_x1 = floor("),
]
_FOCAL_TERMS = [Clue("+= -c1", "* term1 * zp;"), Clue("+= -c2", "* term2 * zn;")]
_LABELS_FROM_1 = [Clue("c1 =", "(t == (d + 1));"), Clue("c2 =", "(t >= 0 &"), *_FOCAL_TERMS]
_LABELS_FROM_0 = [Clue("c1 =", "(t == d);"), Clue("c2 =", "(t >= 0 &"), *_FOCAL_TERMS]


class Pair(NamedTuple):
    """A forward and its backward. The braces in a name stand for the direction."""

    forward: EntryPoint
    backward: EntryPoint

    def bound(self, name: str, theirs: str) -> list[Bound]:
        return [
            Bound(name.format("forward"), theirs.format("forward"), self.forward),
            Bound(name.format("backward"), theirs.format("backward"), self.backward),
        ]

    def named(self, name: str) -> Table:
        return {name.format("forward"): self.forward, name.format("backward"): self.backward}


_V1 = Pair(mmdet.roi_align_forward_v1, mmdet.roi_align_backward_v1)
_V2 = Pair(mmdet.roi_align_forward_v2, mmdet.roi_align_backward_v2)
_POOL = Pair(mmdet.roi_pool_forward, mmdet.roi_pool_backward)
_FOCAL_FROM_0 = Pair(mmdet.focal_loss_forward_since_2, mmdet.focal_loss_backward_since_2)
_FOCAL_FROM_1 = Pair(maskrcnn.sigmoid_focalloss_forward, maskrcnn.sigmoid_focalloss_backward)
_BENCHMARKS_ALIGN = Pair(maskrcnn.roi_align_forward, maskrcnn.roi_align_backward)
_BENCHMARKS_POOL = Pair(maskrcnn.roi_pool_forward, maskrcnn.roi_pool_backward)

VARIANTS = [
    # maskrcnn-benchmark, and its forks FCOS, GLIP and AdelaiDet.
    Variant(
        [Bound("nms", "nms", maskrcnn.nms)],
        [Clue("nms_cpu(dets, scores,"), *_CPU_OVERLAP_PLUS_1, _CPU_AT_OR_PAST, *_CUDA_NMS_PLUS_1],
        paths="nms",
    ),
    Variant([Bound("ml_nms", "ml_nms", maskrcnn.ml_nms)], _CUDA_NMS_PLUS_1, paths="ml_nms"),
    Variant(
        [Bound("soft_nms", "soft_nms", maskrcnn.soft_nms)],
        [*_CPU_OVERLAP_PLUS_1, _GAUSSIAN_DECAY],
        paths="soft_nms",
    ),
    Variant(_BENCHMARKS_ALIGN.bound("roi_align_{}", "ROIAlign_{}"), _ALIGN, paths="ROIAlign_"),
    Variant(_BENCHMARKS_POOL.bound("roi_pool_{}", "ROIPool_{}"), _POOL_ROUNDED, paths="ROIPool_"),
    Variant(
        _FOCAL_FROM_1.bound("sigmoid_focalloss_{}", "SigmoidFocalLoss_{}"),
        _LABELS_FROM_1,
        paths="SigmoidFocalLoss",
    ),
    # mmdet 1.x.
    Variant(
        [Bound("nms", "nms", mmdet.nms_cpu)],
        [*_CPU_OVERLAP_PLUS_1, _CPU_AT_OR_PAST, Clue("return at::nonzero(")],
        paths="nms_cpu.cpp",
        file="nms_cpu.cpp",
    ),
    Variant(
        [Bound("nms", "nms", mmdet.nms_cuda)],
        _CUDA_NMS_PLUS_1,
        paths="nms_kernel",
        file="nms_cuda.cpp",
    ),
    Variant(
        [Bound("soft_nms_cpu", "", mmdet.soft_nms_cython)], _CYTHON_DECAYS, paths="soft_nms_cpu.pyx"
    ),
    Variant(
        [Bound("soft_nms", "soft_nms", mmdet.soft_nms)],
        [*_CPU_OVERLAP_PLUS_1, *_DECAYS],
        paths="nms_cpu.cpp",
    ),
    Variant(_V1.bound("{}", "roi_align_{}_cuda"), _ALIGN_V1),
    Variant(_V1.bound("{}_v1", "ROIAlign_{}V1"), _ALIGN_V1),
    Variant(_V2.bound("{}_v2", "ROIAlign_{}V2"), _ALIGN_V2),
    Variant(_POOL.bound("{}", "roi_pooling_{}_cuda"), _POOL_UNROUNDED),
    Variant(_FOCAL_FROM_1.bound("{}", "SigmoidFocalLoss_{}"), _LABELS_FROM_1),
    # mmdet 2.0, and its fork vedadet. RoIAlign is as before.
    Variant(
        [Bound("nms", "nms", mmdet.nms_since_2)],
        [*_CPU_OVERLAP, _CPU_PAST, Clue("return keep_t.narrow("), *_CUDA_NMS],
        file="nms_ext.cpp",
    ),
    Variant(
        [Bound("soft_nms", "soft_nms", mmdet.soft_nms_since_2)],
        [*_CPU_OVERLAP, *_DECAYS],
        paths="nms_cpu.cpp",
    ),
    Variant(_POOL.bound("{}", "roi_pooling_{}"), _POOL_UNROUNDED),
    Variant(_FOCAL_FROM_0.bound("{}", "SigmoidFocalLoss_{}"), _LABELS_FROM_0),
]

# Without its kernels, an extension of mmdet is known by the name of the file that binds it.
_BY_FILE: dict[str, Table] = {
    "nms_cpu": {"nms": mmdet.nms_cpu, "soft_nms": mmdet.soft_nms},
    "nms_cuda": {"nms": mmdet.nms_cuda},
    "nms_ext": {"nms": mmdet.nms_since_2, "soft_nms": mmdet.soft_nms_since_2},
    "soft_nms_cpu": {"soft_nms_cpu": mmdet.soft_nms_cython},
    "roi_align_cuda": {**_V1.named("{}"), **_V1.named("{}_v1"), **_V2.named("{}_v2")},
    "roi_pool_cuda": _POOL.named("{}"),
    "sigmoid_focal_loss": _FOCAL_FROM_1.named("{}"),
    "sigmoid_focal_loss_cuda": _FOCAL_FROM_1.named("{}"),
    "sigmoid_focal_loss_ext": _FOCAL_FROM_0.named("{}"),
}
# In a library, one of these names shows that the extension is of maskrcnn-benchmark's family.
_FAMILY_NAMES = ("sigmoid_focalloss_forward", "bezier_align_forward", "ml_nms")
_ALL_NAMES = {bound.name for variant in VARIANTS for bound in variant.functions}
_DIRECTIVE_OR_STRING = re.compile(r'^\s*#.*|"[^"\n]*"', re.MULTILINE)


def tables_for(bindings: Bindings) -> list[Table]:
    """Ours for those of its functions whose arithmetic the evidence settles."""
    if _ALL_NAMES.isdisjoint(bindings.functions):
        tables = []  # Most extensions end here, and none of their kernels is read.
    elif _has_arithmetic(bindings.code()):
        tables = [
            {bound.name: bound.ours for bound in variant.functions}
            for variant in VARIANTS
            if _is_shown_by(bindings, variant)
        ]
    else:
        tables = _by_names_alone(bindings)
    if "get_compiling_cuda_version" in bindings.functions:
        tables.append(compiling_info.BY_NAME)
    return tables


def _has_arithmetic(code: str) -> bool:
    """An operator in an ``#include`` or a description does not count."""
    statements = _DIRECTIVE_OR_STRING.sub("", code)
    return any(operator in statements for operator in "+-*/")


def _by_names_alone(bindings: Bindings) -> list[Table]:
    if not bindings.files:
        is_of_the_family = any(name in bindings.functions for name in _FAMILY_NAMES)
        return [maskrcnn.BY_NAME] if is_of_the_family else []
    if bindings.is_deformable():
        return [maskrcnn.BY_NAME, {"soft_nms": maskrcnn.soft_nms}]
    return [_BY_FILE[file.stem] for file in bindings.files if file.stem in _BY_FILE]


def _is_shown_by(bindings: Bindings, variant: Variant) -> bool:
    if any(bindings.functions.get(bound.name) != bound.theirs for bound in variant.functions):
        return False
    if variant.file and [file.name for file in bindings.files] != [variant.file]:
        return False
    code = _without_spaces(bindings.code(variant.paths))
    return all(_holds(clue, code) for clue in variant.clues)


def _holds(clue: Clue, code: str) -> bool:
    leads = code.count(_without_spaces(clue.lead))
    return leads > 0 and code.count(_without_spaces(clue.lead + clue.rest)) == leads


def _without_spaces(text: str) -> str:
    return "".join(text.split())
