from src.core import YAMLConfig

from recipes.comparison import awakened, compare, image

config = YAMLConfig("configs/dfine/dfine_hgnetv2_n_coco.yml", eval_spatial_size=[256, 320])
config.yaml_cfg["HGNetv2"]["pretrained"] = False
model, input, outputs = awakened(config.model), image(256, 320), []
model.decoder.decoder.layers[-1].register_forward_hook(lambda *given: outputs.append(given[2]))
# The heads begin at zero, so this compares the decoder's last layer.
compare("the whole model", model, lambda: model(input) and outputs.pop())
