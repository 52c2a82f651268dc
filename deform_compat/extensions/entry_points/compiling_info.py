"""What OpenMMLab's extensions say of their build. Training scripts log both answers."""

from deform_compat.extensions.entry_points.facts import Kind, Table, entry_point


@entry_point(Kind.PLAIN, is_compared=False)
def get_compiler_version() -> str:
    return "none (deform_compat supplies this extension)"


@entry_point(Kind.PLAIN, is_compared=False)
def get_compiling_cuda_version() -> str:
    return "not available"


BY_NAME: Table = {
    "get_compiler_version": get_compiler_version,
    "get_compiling_cuda_version": get_compiling_cuda_version,
}
