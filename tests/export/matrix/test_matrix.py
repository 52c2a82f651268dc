import pytest
import torch

import deform_compat
from tests.export.matrix import layers
from tests.export.matrix.ways import DIFFERS_ONLY_FOR, WAYS
from tests.export.models import OTHER_SHAPES, TRACED, image

FX = ("fx", "lowered_fx")
# The cells that cannot work, as (ways, trait, reason). docs/reference/export.md lists them.
LIMITS = [
    (FX, layers.AUTOGRAD_FUNCTION, "torch.fx does not trace autograd functions"),
    (FX, layers.EARLY, "torch.fx cannot trace torchvision's own function"),
    (FX, layers.ROUNDS_LOCATIONS, "the layer branches on a shape, as upstream's does"),
    (["lowered_fx"], layers.POOLING, "lower expands a pooling only in an ExportedProgram"),
    (["core_ml"], layers.SIX_AXES, "Core ML takes no tensor with six axes"),
    (["executorch"], layers.ADAPTIVE, "ExecuTorch needs a bound on the size of each tensor"),
]


def cells():
    for name, row in layers.ROWS.items():
        for way, (_, marks, _) in WAYS.items():
            if way in DIFFERS_ONLY_FOR and not DIFFERS_ONLY_FOR[way] & row.traits:
                continue
            if not any(way in ways and trait in row.traits for ways, trait, _ in LIMITS):
                yield pytest.param(name, way, marks=marks, id=f"{name}/{way}")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "way"), list(cells()))
def test_the_export_computes_what_the_model_does(name, way):
    deform_compat.patch(extensions=True)
    traits = layers.ROWS[name].traits
    model = layers.build(name)
    exported = WAYS[way].export(model, traits)
    if exported is None:
        return
    has_free_sizes = WAYS[way].has_free_sizes(traits)
    for x in [-image(model, TRACED), *[image(model, s) for s in OTHER_SHAPES if has_free_sizes]]:
        with torch.no_grad():
            found = torch.as_tensor(exported(x))
            torch.testing.assert_close(found, model(x), **layers.tolerance(traits))
