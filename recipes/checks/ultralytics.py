import torch
import torchvision
from ultralytics.nn.tasks import DetectionModel, RTDETRDetectionModel
from ultralytics.utils.torch_utils import get_flops

from recipes.comparison import awakened, compare, image, require

detr = RTDETRDetectionModel("rtdetr-l.yaml", verbose=False)
decoder = detr.model[-1]
decoder.num_queries = 20
maps = [torch.randn(1, 256, 12 >> level, 16 >> level) for level in range(3)]


def decode():
    raw_outputs = decoder(maps)[1]  # The first item is the chosen predictions.
    boxes, scores = raw_outputs[:2]
    return boxes, scores


compare("RT-DETR's decoder", decoder, decode)


class Deformable(torch.nn.Module):
    """As YOLO forks write it."""

    def __init__(self, plain):
        super().__init__()
        window = plain.kernel_size, plain.stride, plain.padding
        self.offset = torch.nn.Conv2d(plain.in_channels, 18, *window)
        self.conv = torchvision.ops.DeformConv2d(plain.in_channels, plain.out_channels, *window)

    def forward(self, input):
        return self.conv(input, self.offset(input))


yolo = DetectionModel("yolov8n.yaml", verbose=False)
input = image()
yolo.model[1].conv = Deformable(yolo.model[1].conv)
compare("YOLOv8n with DeformConv2d", awakened(yolo), lambda: yolo(input)[0])
torch.use_deterministic_algorithms(True)  # This fills its uninitialised input with NaN.
require(get_flops(yolo, 64) > 0, "its FLOPs are counted")
