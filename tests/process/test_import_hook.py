import importlib
import importlib.util
import sys
import warnings
from importlib.machinery import SourceFileLoader

import pytest

from deform_compat.process.import_hook import when_imported, whenever_matched

NAME = "watched_module"


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    path = tmp_path / f"{NAME}.py"
    path.write_text("value = 7")
    yield path
    sys.modules.pop(NAME, None)


@pytest.fixture
def seen(source):
    values = []
    cancel = when_imported(NAME, lambda: values.append(importlib.import_module(NAME).value))
    yield values
    cancel()


def test_runs_once_after_the_module_and_restores_its_loader(seen):
    assert seen == []
    module = importlib.import_module(NAME)
    assert type(module.__loader__) is type(module.__spec__.loader) is SourceFileLoader
    importlib.reload(module)
    assert seen == [7]


def test_runs_at_once_for_a_loaded_module(source):
    importlib.import_module(NAME)
    calls = []
    when_imported(NAME, lambda: calls.append(1))
    assert calls == [1]


def test_survives_a_probe(seen):
    assert importlib.util.find_spec(NAME).loader.get_source(NAME) == "value = 7"
    assert seen == []
    importlib.import_module(NAME)
    assert seen == [7]


def test_survives_a_failed_import(seen, source):
    source.write_text("1 / 0")
    with pytest.raises(ZeroDivisionError):
        importlib.import_module(NAME)
    source.write_text("value = 8")
    importlib.import_module(NAME)
    assert seen == [8]


def test_an_absent_module_stays_absent(seen, source):
    source.unlink()
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(NAME)


def test_a_cancelled_watch_never_runs(seen):
    cancel = when_imported(NAME, lambda: seen.append("cancelled"))
    cancel()
    importlib.import_module(NAME)
    assert seen == [7]


@pytest.mark.parametrize("place", [0, 1])
def test_coexists_with_a_hook_that_asks_every_finder(seen, monkeypatch, place):
    class Foreign:
        busy = False

        def find_spec(self, name, path=None, target=None):
            if name != NAME or self.busy:
                return None
            self.busy = True
            try:
                return importlib.util.find_spec(name)
            finally:
                self.busy = False

    monkeypatch.setattr(
        sys, "meta_path", [*sys.meta_path[:place], Foreign(), *sys.meta_path[place:]]
    )
    importlib.import_module(NAME)
    assert seen == [7]


def test_a_failing_callback_is_one_warning(source):
    when_imported(NAME, lambda: 1 / 0)
    with pytest.warns(RuntimeWarning, match=f"{NAME}: ZeroDivisionError") as caught:
        assert importlib.import_module(NAME).value == 7
    assert len(caught) == 1


def test_the_import_succeeds_even_where_warnings_are_errors(source, capsys):
    when_imported(NAME, lambda: 1 / 0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert importlib.import_module(NAME).value == 7
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_a_lasting_watch_sees_a_name_in_any_package_at_every_load(source):
    for path in (source.parent / "watched_package" / source.name, source.with_name(f"un{NAME}.py")):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    inner = f"watched_package.{NAME}"
    names = []
    module = importlib.import_module(NAME)
    cancel = whenever_matched(lambda name: name in (NAME, inner), names.append)
    importlib.import_module(inner)
    importlib.import_module(f"un{NAME}")
    importlib.reload(module)
    cancel()
    importlib.reload(module)
    assert names == [NAME, inner, NAME]
    for name in (inner, "watched_package", f"un{NAME}"):
        del sys.modules[name]
