"""``DCNv3``, InternImage's extension. Version 1.1 added ``remove_center``; both forms work."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from deform_compat.extensions import version
from deform_compat.extensions.aggregation import aggregate, aggregate_gradients, read_arguments
from deform_compat.startup.import_hook import when_imported

if __name__ == "DCNv3":  # the finder could not know beforehand that an installed one would fail
    when_imported("pkg_resources", version.announce)


def dcnv3_forward(input: Tensor, offset: Tensor, mask: Tensor, *arguments: Any) -> Tensor:
    following = ("im2col_step", "remove_center")
    geometry, rest = read_arguments("dcnv3_forward", arguments, following, optional=1)
    return aggregate(input, offset, mask, geometry, rest.get("remove_center", False))


def dcnv3_backward(input: Tensor, offset: Tensor, mask: Tensor, *arguments: Any) -> list[Tensor]:
    """The gradients of input, offset and mask."""
    following = ("grad_output", "im2col_step", "remove_center")
    geometry, rest = read_arguments("dcnv3_backward", arguments, following, optional=1)
    return aggregate_gradients(
        input, offset, mask, rest["grad_output"], geometry, rest.get("remove_center", False)
    )
