"""``DCNv3``, InternImage's extension. Version 1.1 added ``remove_center``; both forms work."""

from deform_compat.extensions import version
from deform_compat.extensions.adapters import define
from deform_compat.extensions.aggregation import GEOMETRY, backward, forward
from deform_compat.startup.import_hook import when_imported

if __name__ == "DCNv3":  # the finder could not know beforehand that an installed one would fail
    when_imported("pkg_resources", version.announce)

define(
    globals(),
    dcnv3_forward=(forward, f"input offset mask {GEOMETRY} im2col_step remove_center?"),
    dcnv3_backward=(
        backward,
        f"input offset mask {GEOMETRY} grad_output im2col_step remove_center?",
    ),
)
