from models.birefnet import BiRefNet

from recipes.comparison import compare, image

model = BiRefNet(bb_pretrained=False)
input = image(64, 64)
compare("the whole model", model, lambda: model(input))
