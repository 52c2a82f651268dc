"""Every entry point that we have, for an extension that is known by the names that it binds."""

from __future__ import annotations

from deform_compat.extensions.entry_points import (
    d3d,
    dcn,
    dcn_v2,
    dcnv3,
    dcnv4,
    deformable_detr,
    detectors,
    detectron2,
    mmcv,
    mmcv_convolution,
    mmdet,
    sparse4d,
)
from deform_compat.extensions.entry_points.exposing import expose_all
from deform_compat.extensions.entry_points.facts import Table
from deform_compat.extensions.refusals import refusing
from deform_compat.extensions.sources.bindings import Bindings
from deform_compat.names import row_for


def _with_names_for_each_build(table: Table) -> Table:
    """mmdet 1.x and its copies put "cuda" or "cpu" into a name, in either of two places.

    For example, there are ``deform_conv_forward_cuda`` and ``deform_conv_cuda_forward``.
    """
    extended = dict(table)
    for name, function in table.items():
        for build in ("cuda", "cpu"):
            in_the_middle = name.replace("_forward", f"_{build}_forward")
            in_the_middle = in_the_middle.replace("_backward", f"_{build}_backward")
            extended[in_the_middle] = function
            extended[f"{name}_{build}"] = function
    return extended


# Several tables have one name, such as ``deform_conv_forward``. A call's arguments tell them apart.
DEFORMABLE: list[Table] = [
    _with_names_for_each_build(mmcv_convolution.BY_NAME),
    _with_names_for_each_build(mmdet.BY_NAME),
    {"deform_conv_backward_filter": mmcv_convolution.deform_conv_backward_parameters},  # detectron2
    deformable_detr.BY_NAME,
    deformable_detr.WITHOUT_STARTS,
    mmcv.DEFORMABLE,
    mmcv.WITHOUT_STARTS,
    sparse4d.BY_NAME,
    dcn.BY_NAME,
    d3d.BY_NAME,
    dcn_v2.BY_NAME,
    dcnv3.BY_NAME,
    dcnv4.BY_NAME,
]


def fill(namespace: dict[str, object], bindings: Bindings | None) -> None:
    """Gives a supplied module its functions. ``bindings`` is None if its sources are unknown."""
    module = str(namespace["__name__"])
    # A module that is listed by name may serve several projects, or one that has lost its sources.
    tables = list(DEFORMABLE) if bindings is None or row_for(module) is not None else []
    if bindings is not None:
        tables += tables_for(bindings)
        # A bound class has methods such as ``__repr__``, which are no names for a module.
        public = [name for name in bindings.functions if not name.startswith("_")]
        namespace.update({name: refusing(module, name) for name in public})
    # This replaces the refusal of each name that we have.
    expose_all(namespace, *tables)


def tables_for(bindings: Bindings) -> list[Table]:
    """Ours for each name that it binds. A name that we lack is in none of the tables."""
    tables = [*DEFORMABLE, *detectors.tables_for(bindings)]
    if "deform_conv_backward_filter" in bindings.functions:
        tables.append(detectron2.BY_NAME)
    return [
        {name: function for name, function in table.items() if name in bindings.functions}
        for table in tables
    ]


def missing_from(bindings: Bindings) -> list[str]:
    """The names that it binds, and we lack."""
    tables = tables_for(bindings)
    return [name for name in bindings.functions if not any(name in table for table in tables)]
