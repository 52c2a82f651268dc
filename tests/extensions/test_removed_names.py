"""Names that torchvision has removed are supplied to the code that needs them."""

import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
import torchvision

import deform_compat
from deform_compat.report import findings
from deform_compat.settings import state
from tests.support.processes import run_code

TENSOR_MODULE = "torchvision.transforms.functional_tensor"
IMPORTS = """
from torchvision.models.utils import load_state_dict_from_url
from torchvision.ops import _new_empty_tensor
from torchvision.ops.misc import _NewEmptyTensorOp, _output_size
from torchvision.transforms import functional_pil
from torchvision.transforms.functional_tensor import rgb_to_grayscale
"""
NEEDS = [
    "from torchvision.models.utils import load_state_dict_from_url",
    "from torchvision.models import utils",
    "from torchvision.ops import _new_empty_tensor",
    "import torchvision; torchvision.ops.misc._output_size",
]

pytestmark = pytest.mark.filterwarnings("ignore:The torchvision.transforms.functional_")


@pytest.fixture
def run(plant, monkeypatch):
    """Imports the text as a project's module, with the extensions on."""
    monkeypatch.setattr(state, "findings", {})
    deform_compat.patch(extensions=True)
    return lambda text: import_module(plant("project.py", text))


def reported():
    return [line for line in findings.lines(state.settings) if line.startswith("torchvision.")]


def test_renamed_modules_hold_torchvisions_own_functions(run):
    project, image = run(IMPORTS), torch.linspace(0, 1, 60).view(3, 4, 5)
    red, green, blue = image
    gray = 0.2989 * red + 0.587 * green + 0.114 * blue
    torch.testing.assert_close(project.rgb_to_grayscale(image), gray[None])
    assert project.load_state_dict_from_url is torch.hub.load_state_dict_from_url
    assert project.functional_pil.hflip is torchvision.transforms._functional_pil.hflip


@pytest.mark.parametrize(
    "scaling", [([7, 9], None), (None, 2.0), (None, 0.7), (None, (1.5, 3.0))], ids=str
)
def test_an_empty_batch_is_resized_as_torch_does_it(run, scaling):
    project, empty = run(IMPORTS), torch.zeros(0, 3, 5, 6, dtype=torch.float64, requires_grad=True)
    expected = torchvision.ops.misc.interpolate(empty, *scaling, "nearest", None)
    assert expected.shape == F.interpolate(empty, *scaling).shape
    shape = [0, 3, *project._output_size(2, empty, *scaling)]
    for new_empty in (project._new_empty_tensor, project._NewEmptyTensorOp.apply):
        resized = new_empty(empty, shape)
        torch.testing.assert_close(resized, expected)
        assert torch.autograd.grad(resized.sum(), empty)[0].shape == empty.shape


@pytest.mark.parametrize("scaling", [(None, None), ([7, 9], 2.0), (None, (1, 2, 3))], ids=str)
def test_a_bad_scaling_is_an_error(run, scaling):
    with pytest.raises(ValueError, match=r"scale.factor"):
        run(IMPORTS)._output_size(2, torch.zeros(0, 3, 5, 6), *scaling)


def test_only_a_name_that_was_used_is_reported(run):
    assert reported() == []
    run("from torchvision.ops.misc import _output_size\nimport torchvision.models.utils")
    assert reported() == [
        "torchvision.ops.misc._output_size: supplied, since torchvision has removed it",
        "torchvision.models.utils: supplied, since torchvision has removed it",
    ]


@pytest.mark.parametrize("need", NEEDS)
@pytest.mark.parametrize("caught", ["", "(AttributeError, ImportError)", "Exception"])
def test_a_program_with_its_own_way_takes_that(run, need, caught):
    assert (
        run(f"try:\n  {need}\n  is_old = True\nexcept {caught}:\n  is_old = False").is_old is False
    )
    assert reported() == []


@pytest.mark.parametrize("need", NEEDS)
@pytest.mark.parametrize(
    "around",
    [
        "try:\n  {}\nfinally:\n  pass",
        "try:\n  {}\nexcept KeyboardInterrupt:\n  raise SystemExit",
        "try:\n  {}\nexcept Exception:\n  raise SystemExit",
        "try:\n  import no_such_module\nexcept ImportError:\n  {}",
        "try:\n  def load():\n    {}\nexcept ImportError:\n  pass\nload()",
    ],
)
def test_a_try_that_has_no_other_way_gets_the_name(run, need, around):
    run(around.format(need))
    assert len(reported()) == 1


def test_asking_gets_torchvisions_own_answer(run):
    assert not hasattr(torchvision.ops, "_new_empty_tensor")
    assert getattr(torchvision.ops.misc, "_output_size", None) is None
    assert find_spec("torchvision.models.utils") is None
    with pytest.raises(ImportError, match="_never_was"):
        run("from torchvision.ops import _never_was")
    assert reported() == []


def test_what_torchvision_still_has_is_its_own(run, tmp_path, monkeypatch):
    (tmp_path / "utils.py").write_text("is_real = True")
    monkeypatch.setattr(torchvision.models, "__path__", [str(tmp_path)])
    monkeypatch.setattr(torchvision.ops.misc, "_output_size", len, raising=False)
    project = run(
        "from torchvision.models import utils\nfrom torchvision.ops.misc import _output_size"
    )
    del sys.modules["torchvision.models.utils"], torchvision.models.utils
    assert project.utils.is_real
    assert project._output_size is len
    assert reported() == []


def test_the_undo_leaves_torchvision_as_it_was(plant):
    owners = (torchvision.models, torchvision.ops, torchvision.ops.misc)
    before = [dict(vars(owner)) for owner in owners]
    with deform_compat.patched(extensions=True):
        project = import_module(plant("project.py", IMPORTS))
    assert [vars(owner) for owner in owners] == before
    assert project._new_empty_tensor(torch.zeros(0), [0, 2]).shape == (0, 2)
    deform_compat.patch(fast=True)
    for need in NEEDS:
        with pytest.raises((ImportError, AttributeError)):
            exec(need)


def test_the_undo_keeps_a_programs_own_stand_in(run, monkeypatch):
    run(IMPORTS)
    own = ModuleType(TENSOR_MODULE)
    monkeypatch.setitem(sys.modules, TENSOR_MODULE, own)
    deform_compat.unpatch()
    assert sys.modules[TENSOR_MODULE] is own
    monkeypatch.undo()
    del sys.modules[TENSOR_MODULE]


def test_the_auto_patch_supplies_them_and_imports_nothing_early():
    code = f"import sys, deform_compat.auto\nassert 'torch' not in sys.modules\n{IMPORTS}"
    said = run_code(code, env={"DEFORM_COMPAT": "extensions,report"}).stderr
    assert "torchvision.models.utils: supplied, since torchvision has removed it" in said
    assert "torchvision.ops.misc._NewEmptyTensorOp: supplied" in said
