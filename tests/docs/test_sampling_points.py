"""The example draws the places that a layer really reads."""

import pytest
import torch
from torchvision.ops import DeformConv2d

from tests.support.processes import run_python

pytest.importorskip("matplotlib")

from examples.sampling_points import output_of, points_of


@pytest.mark.parametrize(
    "window",
    [{"kernel_size": 3, "padding": 1}, {"kernel_size": (2, 3), "stride": (2, 1), "dilation": 2}],
)
def test_a_point_is_where_its_tap_reads(window):
    """Each pixel holds its own coordinates, so a sample's value is its position."""
    torch.manual_seed(0)
    image = torch.stack(torch.meshgrid(torch.arange(20.0), torch.arange(24.0), indexing="ij"))[None]
    conv = DeformConv2d(2, 2, groups=2, bias=False, **window)
    taps = conv.weight[0].numel()
    offset = torch.randn(1, 2 * taps, *torch.nn.Conv2d(2, 2, **window)(image).shape[2:])
    with_a_mask = torch.cat([offset, torch.rand_like(offset[:, :taps])], 1)
    points = points_of(conv, with_a_mask, pixel=(5, 9))
    assert len(points) == taps
    for tap, point in enumerate(points):
        conv.weight.data.zero_().flatten(1)[:, tap] = 1
        torch.testing.assert_close(conv(image, offset)[0, :, 5, 9], point)


def test_a_layer_that_is_not_called_is_an_error():
    with pytest.raises(ValueError, match="did not call"):
        output_of(torch.nn.Identity(), run=lambda: None)


@pytest.mark.slow
def test_the_scripts_draw_the_manuals_pictures(tmp_path):
    run_python("-m", "devtools.pictures", tmp_path)
    drawn = {path.name for path in tmp_path.iterdir() if path.stat().st_size > 10_000}
    assert drawn == {"attention.png", "convolution.png", "routing.png"}
