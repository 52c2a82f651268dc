import pytest

from deform_compat.settings import environment, marker
from deform_compat.settings.words import as_text

# As the first release wrote it. Every later release must read this.
VERSION_1 = """\
# Written by `deform-compat enable`. `deform-compat disable` removes it.
version = 1
settings = fast,backend=portable
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "complaints", [])
    return tmp_path / marker.NAME


@pytest.mark.parametrize(
    "data",
    [
        VERSION_1.encode(),
        VERSION_1.replace("\n", "\r\n").encode(),
        VERSION_1.replace("\n", "\r").encode(),
        VERSION_1.encode("utf-8-sig"),
        VERSION_1.encode("utf-16"),
        VERSION_1.upper().strip().encode(),
        ("# caf\xe9\n" + VERSION_1).encode("cp1252"),
        b'\n\tsettings="backend = portable, fast"  # mine\n\nversion=1\n\n',
    ],
)
def test_version_1_opens_however_it_was_saved(path, data):
    path.write_bytes(data)
    assert as_text(environment.from_marker(str(path)).settings) == "fast,backend=portable"
    assert environment.complaints == []


def test_what_is_written_is_version_1(path):
    marker.write(str(path), "fast,backend=portable")
    assert path.read_text() == VERSION_1
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (b"", "it gives no version"),
        (b"version = 1\n", "it gives no settings"),
        (b"version = 1\nsettings =\n", "it gives no settings"),
        (b"version = 2\nmode = new\n", "its version is '2', but this release reads 1"),
        (b"version = 1\nsettings = 1\nfast\n", "line 3 is 'fast'"),
        (b"version = 1\nsettings = 1\nsettings = 0\n", "line 3 repeats 'settings'"),
        (b"version = 1\nsettings = fa", "unknown word 'fa'"),
        (b"\0\xff" * 50, "line 1 is"),
        (b"#" * 70000, "it is too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_marker_warns_once_and_switches_nothing_on(path, data, fault):
    path.write_bytes(data)
    with pytest.warns(RuntimeWarning) as caught:
        assert [environment.from_marker(str(path)) for _ in range(2)] == [None, None]
    assert len(caught) == 1
    assert fault in str(caught[0].message)
    assert (f"in {path}" if "word" in fault else f"ignoring {path}") in str(caught[0].message)


def test_an_unreadable_marker_warns(path):
    path.mkdir()
    with pytest.warns(RuntimeWarning, match="cannot be read"):
        assert environment.from_marker(str(path)) is None
