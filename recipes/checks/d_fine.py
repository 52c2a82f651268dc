from src.core import YAMLConfig

from recipes.comparison import awakened, compare, image

config = YAMLConfig("configs/dfine/dfine_hgnetv2_n_coco.yml", eval_spatial_size=[256, 320])
config.yaml_cfg["HGNetv2"]["pretrained"] = False
model = awakened(config.model)
input = image(256, 320)
outputs = []


def keep_output(layer, inputs, output):
    outputs.append(output)


def decode():
    """The heads begin at zero, so this gives the output of the decoder's last layer."""
    model(input)
    return outputs.pop()


model.decoder.decoder.layers[-1].register_forward_hook(keep_output)
compare("the whole model", model, decode)
