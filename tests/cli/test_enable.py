import errno
import os
import site

import pytest

from deform_compat.cli.main import COMMANDS, main
from deform_compat.settings import marker
from tests.support.processes import run_code


@pytest.fixture
def path(tmp_path, monkeypatch):
    """The marker of a stand-in environment."""
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(tmp_path)])
    monkeypatch.setattr(site, "ENABLE_USER_SITE", False)
    (tmp_path / "deform_compat.pth").touch()
    return tmp_path / marker.NAME


@pytest.mark.parametrize(
    ("words", "stored"),
    [([], "1"), (["Fast,", "VERIFY"], "fast,verify"), (["backend=native"], "backend=native")],
)
def test_enable_replaces_even_a_damaged_marker(path, words, stored):
    path.write_text("damaged")
    assert main(["enable", *words]) == 0
    assert marker.read(str(path)) == stored


@pytest.mark.parametrize("words", [["disable"], ["enable", "off"]])
def test_disable_is_idempotent(path, words):
    main(["enable"])
    assert [main(words), main(words)] == [0, 0]
    assert not path.exists()


def test_disable_removes_even_a_damaged_marker(path):
    path.write_text("damaged")
    assert main(["disable"]) == 0
    assert not path.exists()


def test_a_wrong_word_changes_nothing(path, capsys):
    main(["enable", "verify"])
    with pytest.raises(SystemExit, match="2"):
        main(["enable", "fats"])
    assert "unknown word 'fats'" in capsys.readouterr().err
    assert marker.read(str(path)) == "verify"


@pytest.mark.parametrize(("command", "variable"), [("enable", "0"), ("disable", "fast")])
def test_an_overriding_variable_is_pointed_out(path, capsys, monkeypatch, command, variable):
    monkeypatch.setenv("DEFORM_COMPAT", variable)
    main([command])
    assert f"DEFORM_COMPAT={variable} is set here" in capsys.readouterr().out


def test_enable_refuses_where_nothing_would_read_the_marker(path, capsys):
    path.with_name("deform_compat.pth").unlink()
    assert main(["enable"]) == 1
    assert "has no deform_compat.pth" in capsys.readouterr().err
    assert not path.exists()


def test_a_read_only_environment_is_a_message(path, capsys, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(os, "replace", refuse)
    assert main(["enable", "fast"]) == 1
    assert "Set DEFORM_COMPAT=fast instead" in capsys.readouterr().err
    assert [entry.name for entry in path.parent.iterdir()] == ["deform_compat.pth"]


def test_help_lists_every_command_without_torch():
    code = """
        import sys
        sys.modules["torch"] = None
        from deform_compat.cli.main import main
        main(["--help"])
    """
    listed = [line.split()[0] for line in run_code(code).stdout.splitlines() if line.strip()]
    assert set(COMMANDS) <= set(listed)
