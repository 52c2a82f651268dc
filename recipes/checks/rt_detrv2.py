from src.core import YAMLConfig

from recipes.comparison import compare, image

config = YAMLConfig("configs/rtdetrv2/rtdetrv2_r18vd_120e_coco.yml", eval_spatial_size=[128, 160])
config.yaml_cfg["PResNet"]["pretrained"] = False
model = config.model
input = image(128, 160)
compare("the whole model", model, lambda: model(input))
