from model.model import create_model
from model.networks import dla
from opts import opts

from recipes.comparison import awakened, compare, image
from recipes.references import for_dcn

options = opts().parse(["tracking", "--gpus", "-1", "--load_model", "spares a download"])
model = create_model(
    options.arch, {"hm": 4, "tracking": 2}, {"hm": [256], "tracking": [256]}, options
)
frames = image(), image()
compare("DLA-34 on two frames", awakened(model), lambda: model(*frames), for_dcn(dla.DCN))
