"""What a detector needs around its deformable layers."""

from deform_compat.extensions.entry_points import maskrcnn_benchmark
from deform_compat.extensions.entry_points.facts import Table
from deform_compat.extensions.sources.bindings import Bindings


def tables_for(bindings: Bindings) -> list[Table]:
    return [maskrcnn_benchmark.BY_NAME] if "sigmoid_focalloss_forward" in bindings.functions else []
