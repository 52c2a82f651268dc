"""``DCNv3``, InternImage's extension. Version 1.1 added ``remove_center``; both forms work."""

from deform_compat.extensions import version
from deform_compat.extensions.adapters import define
from deform_compat.extensions.aggregation import V3_BACKWARD, V3_FORWARD
from deform_compat.startup.import_hook import when_imported

if __name__ == "DCNv3":  # the finder could not know beforehand that an installed one would fail
    when_imported("pkg_resources", version.announce)

define(globals(), dcnv3_forward=V3_FORWARD, dcnv3_backward=V3_BACKWARD)
