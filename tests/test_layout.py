"""The rules that docs/internals/architecture.md gives for the package's imports."""

import ast
import graphlib
from pathlib import Path

import deform_compat

PACKAGE = Path(deform_compat.__file__).parent
ROWS = [
    {"__main__", "auto", "pyinstaller", "pytest_plugin"},
    {"cli"},
    {"dormant", "testing"},
    {"patching"},
    {"rebinding"},
    {"extensions", "export", "cuda_as"},
    {"dispatch"},
    {"native", "cpu", "cuda", "npu", "grid_sample", "portable"},
    {"checking", "report"},
    {"operators"},
    {"core"},
    {"settings"},
    {"process"},
    {"names"},
]
FILES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"  # it only names the public functions, and loads them lazily
}


def imports_of(path):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("deform_compat"):
            for alias in node.names:
                name = f"{node.module}.{alias.name}".removeprefix("deform_compat.")
                yield from [m for m in (name, name.rpartition(".")[0]) if m in FILES][:1]


GRAPH = {name: set(imports_of(path)) for name, path in FILES.items()}


def test_there_is_no_import_cycle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(FILES)


def test_imports_point_down():
    row = {folder: number for number, folders in enumerate(ROWS) for folder in folders}
    pairs = {(a.split(".")[0], b.split(".")[0]) for a, imported in GRAPH.items() for b in imported}
    assert not [(a, b) for a, b in pairs if a != b and row[a] >= row[b]]
