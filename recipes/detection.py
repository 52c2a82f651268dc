"""References for what a detector runs around its deformable layers. None uses torchvision."""

from __future__ import annotations

from collections.abc import Callable
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from recipes.comparison import require

# Two objects in an image of 128 x 160 pixels, as left, top, right and bottom.
HEIGHT = 128
WIDTH = 160
BOXES = torch.tensor([[12.0, 20, 75, 90], [90, 40, 130, 75]])
# This is how mmdet and its copies describe that image.
META = {
    "img_shape": (HEIGHT, WIDTH, 3),
    "ori_shape": (HEIGHT, WIDTH, 3),
    "pad_shape": (HEIGHT, WIDTH, 3),
    "scale_factor": 1.0,
    "flip": False,
    "flip_direction": None,
}


def overlaps(box: Tensor, boxes: Tensor, last_pixel: int) -> Tensor:
    """Intersection over union. ``last_pixel`` is 1 where a box includes its far edges, else 0."""

    def area(near: Tensor, far: Tensor) -> Tensor:
        return (far - near + last_pixel).prod(-1)

    near = torch.maximum(box[:2], boxes[:, :2])
    far = torch.minimum(box[2:], boxes[:, 2:])
    shared = (far - near + last_pixel).clamp(min=0).prod(-1)
    return shared / (area(box[:2], box[2:]) + area(boxes[:, :2], boxes[:, 2:]) - shared)


def nms(
    boxes: Tensor, scores: Tensor, threshold: float, last_pixel: int, labels: Tensor | None = None
) -> Tensor:
    """The indices of the boxes that stay, best first. A box suppresses only its own label."""
    kept = []
    waiting = scores.argsort(descending=True, stable=True)
    while len(waiting):
        best, waiting = waiting[0], waiting[1:]
        kept.append(int(best))
        suppressed = overlaps(boxes[best], boxes[waiting], last_pixel) > threshold
        if labels is not None:
            suppressed &= labels[waiting] == labels[best]
        waiting = waiting[~suppressed]
    return torch.tensor(kept)


def compare_nms(
    what: str, owner: object, name: str, reference: Callable[..., Tensor], run: Callable[[], object]
) -> None:
    """Reports whether each call of ``owner``'s function keeps the boxes that the reference does."""
    supplied = getattr(owner, name)
    agreements = []
    given = 0
    kept = 0

    def both(boxes: Tensor, *others: object) -> Tensor:
        nonlocal given, kept
        indices: Tensor = supplied(boxes, *others)
        agreements.append(torch.equal(indices, reference(boxes, *others)))
        given += len(boxes)
        kept += len(indices)
        return indices

    with mock.patch.object(owner, name, both), torch.no_grad():
        run()
    require(
        all(agreements) and 0 < kept < given,
        f"{what}: {sum(agreements)} of {len(agreements)} calls of {name} agree, "
        f"and keep {kept} of {given} boxes",
    )


def focal_loss(
    logits: Tensor, labels: Tensor, gamma: float, alpha: float, first_label: int
) -> Tensor:
    """The loss of each logit. ``first_label`` is the label that the first column stands for."""
    is_object = labels[:, None] == torch.arange(logits.shape[1]) + first_label
    log_chance = functional.logsigmoid(torch.where(is_object, logits, -logits))
    return -torch.where(is_object, alpha, 1 - alpha) * (1 - log_chance.exp()) ** gamma * log_chance


def roi_align(
    maps: Tensor, rois: Tensor, size: tuple[int, int], scale: float, samples: int
) -> Tensor:
    """mmdet 1.x's RoIAlign, whose boxes include their far edges. It is only for a batch of one."""

    def places(near: Tensor, far: Tensor, bins: int) -> Tensor:
        steps = (torch.arange(bins * samples) + 0.5) / (bins * samples)
        return scale * (near[:, None] + steps * (far + 1 - near).clamp(min=0)[:, None])

    rows = places(rois[:, 2], rois[:, 4], size[0])
    columns = places(rois[:, 1], rois[:, 3], size[1])
    points = torch.stack(torch.broadcast_tensors(columns[:, None], rows[:, :, None]), dim=-1)
    extent = torch.tensor([maps.shape[3], maps.shape[2]])
    grid = (2 * points + 1) / extent - 1
    values = functional.grid_sample(
        maps.expand(len(rois), -1, -1, -1), grid, padding_mode="border", align_corners=False
    )
    is_inside = ((points >= -1) & (points <= extent)).all(-1)
    return functional.avg_pool2d(values * is_inside[:, None], samples)
