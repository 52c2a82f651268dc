"""FairMOT builds its network as CenterNet does, but has other scripts."""

from unittest import mock

from models.model import create_model
from models.networks import pose_dla_dcn

from recipes.comparison import awakened, compare, image
from recipes.references import for_dcn

with mock.patch.object(pose_dla_dcn.DLA, "load_pretrained_model"):  # That would be a download.
    model = create_model("dla_34", {"hm": 4, "wh": 2, "reg": 2}, 256)
    input = image()
compare("DLA-34", awakened(model), lambda: model(input), for_dcn(pose_dla_dcn.DCN))
