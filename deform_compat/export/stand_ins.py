"""Chooses the sizes on which to trace a decomposition, so that the trace serves any other sizes.

The batch and the image's sides are free axes. A tracer takes a size of 1 for a constant, and two
equal sizes for one and the same. So a free axis cannot keep the size that it has in the model, and
gets a stand-in.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from deform_compat.operators.base import AnyOperator


def stand_in_sizes(
    operator: AnyOperator, shapes: Mapping[str, Sequence[int | None]], candidates: Iterable[int]
) -> dict[str, dict[int, int]]:
    """For each tensor, the stand-in for each of its free axes.

    Axes with one label share a stand-in. It is the first candidate that is not a size already.
    """
    taken = {size for shape in shapes.values() for size in shape}
    unused = (size for size in candidates if size not in taken)
    size_of_label: dict[str, int] = {}
    stand_ins: dict[str, dict[int, int]] = {}
    for name, shape in shapes.items():
        stand_ins[name] = {}
        for axis, label in sorted(_free_axes(operator, name, len(shape)).items()):
            if label not in size_of_label:
                size_of_label[label] = next(unused)
            stand_ins[name][axis] = size_of_label[label]
    return stand_ins


def _free_axes(operator: AnyOperator, name: str, rank: int) -> dict[int, str]:
    """The label of each free axis of one tensor, with the axes counted from the first."""
    declared = operator.free_axes.get(name, {})
    # An unbatched tensor lacks the axis that is declared for the batch.
    return {axis % rank: label for axis, label in declared.items() if axis >= -rank}
