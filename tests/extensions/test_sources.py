"""Reading what a project's files bind, within the stated bounds."""

import os

import pytest

from deform_compat.extensions.sources import python_files, tree
from deform_compat.extensions.sources.bindings import bound_in, bound_in_library, module_defined_by

SOURCE = """
// m.def("commented_out", &f); é
/* m.def("in_a_block", &f);
   PYBIND11_MODULE(wrong, m) */
const char* address = "http://example"; PYBIND11_MODULE ( ops , m ) {
  m.def(
      "forward" ,
      &space::roi_align_forward_cuda, "its words", py::arg("input"));
  m.def("plain", plain_cpu);
  m.def("with_a_lambda", [](int x) { return x; });
  pybind11::class_<Eval::Note>(m, "Note").def(pybind11::init<int>());
}
TORCH_LIBRARY(project, m) {
  m.def("nms_rotated", &nms_rotated);
}
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=repr)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1", "gb18030", "utf-16"])
def test_what_a_source_binds_however_it_was_saved(tmp_path, encoding, newline):
    file = tmp_path / "vision.cpp"
    file.write_bytes(SOURCE.replace("\n", newline).encode(encoding))
    assert module_defined_by(file) == "ops"
    assert bound_in([file, tmp_path / "absent.cu"]).functions == {
        "forward": "roi_align_forward_cuda",
        "plain": "plain_cpu",
        "with_a_lambda": "",
        "Note": "",
    }


def test_cython_binds_its_defs(tmp_path):
    file = tmp_path / "soft_nms_cpu.pyx"
    file.write_text("cdef inline float larger(a, b):\n    pass\n\ndef soft_nms_cpu(\n  boxes):\n")
    assert module_defined_by(file) == "soft_nms_cpu"
    assert list(bound_in([file]).functions) == ["soft_nms_cpu"]


def test_a_librarys_names_include_those_that_the_linker_folded(tmp_path):
    library = tmp_path / "_C.so"
    library.write_bytes(b"\x7fELF\0modulated_deform_conv_forward\0ml_nms\0other\0_ZN2at_forward\0")
    names = bound_in_library(library).functions.keys()
    assert {"deform_conv_forward", "modulated_deform_conv_forward", "nms", "ml_nms"} <= names
    assert not {"other", "_ZN2at_forward"} & names


def test_a_search_stops_at_its_bounds(tmp_path, monkeypatch):
    monkeypatch.setattr(tree, "MOST_ENTRIES", 6)
    monkeypatch.setattr(tree, "MOST_ENTRIES_IN_A_FOLDER", 4)
    for folder in "abc":
        (tmp_path / folder).mkdir()
        for number in range(9):
            (tmp_path / folder / f"{number}.cpp").touch()
    assert [file.parent.name for file in tree.sources_in(tmp_path)] == ["a"] * 4


def test_only_the_start_of_a_huge_file_is_read(tmp_path):
    file = tmp_path / "table.cpp"
    file.write_text(" " * tree.MOST_BYTES + SOURCE)
    assert module_defined_by(file) is None


@pytest.mark.skipif(os.name != "posix", reason="needs links and pipes")
def test_links_pipes_and_environments_are_passed_over(tmp_path):
    (tmp_path / "ring").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.cpp")
    for folder in (".git", "build", "venv/site-packages"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "vision.cpp").write_text(SOURCE)
    assert bound_in(tree.sources_in(tmp_path)).functions == {}


@pytest.mark.parametrize(
    ("text", "insists"),
    [
        ("def f():\n if cuda.is_available() and CUDA_HOME: pass\n else: raise OSError", True),
        ("if is_available(): pass\nelif x: raise OSError\nelse: sys.exit(1)", True),
        ("if __name__ == '__main__':\n if not is_available(): raise OSError", True),
        ("if CUDA_HOME is None: raise OSError", True),
        ("assert torch.cuda.is_available()", True),
        ("if is_available(): pass\nelse: print('without CUDA')", False),
        ("if is_available():\n if old: raise OSError", False),
        ("if is_available(): pass\nelif npu: raise OSError\nelse: pass", False),
        ("if forced:\n if CUDA_HOME is None: raise OSError", False),
        ("print 'not Python 3'", False),
    ],
)
def test_which_setup_scripts_insist_on_cuda(tmp_path, text, insists):
    (tmp_path / "setup.py").write_text(text)
    assert python_files.insists_on_cuda(str(tmp_path / "setup.py")) is insists
