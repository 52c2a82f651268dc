"""What ``help()`` shows of each public function."""

import doctest
import inspect

import pytest

import deform_compat
from deform_compat import export, testing

PUBLIC = [
    pytest.param(module, name, id=f"{module.__name__}.{name}")
    for module in (deform_compat, export, testing)
    for name in module.__all__
]


@pytest.mark.parametrize(("module", "name"), PUBLIC)
def test_its_example_runs(module, name):
    docstring = inspect.getdoc(getattr(module, name))
    example = doctest.DocTestParser().get_doctest(docstring, {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted > 0
    assert failed == 0
    assert not deform_compat.is_patched()


@pytest.mark.parametrize(("module", "name"), PUBLIC)
def test_it_shows_its_own_name_and_no_meaningless_default(module, name):
    function = getattr(module, name)
    assert function.__name__ == name
    for parameter in inspect.signature(function).parameters.values():
        assert parameter.default is not Ellipsis
        assert "object at 0x" not in repr(parameter.default)
