import inspect
import json
import math
from pathlib import Path
from unittest import mock

import mmdet
import pytest
import torch
import torchvision
from mmdet.datasets import CocoDataset
from mmdet.registry import MODELS
from mmdet.testing import demo_mm_inputs
from mmdet.utils import register_all_modules
from mmengine import Config

from deform_compat.operators.conv import CONV
from deform_compat.testing import assert_model_matches
from recipes.coco import write_coco
from recipes.comparison import compare, require
from recipes.references import flat_modulated_conv as flat_conv
from recipes.references import for_mmcv
from recipes.scripts import TRUSTING, assignments, run_script
from tests.support.faults import FAULTS

BOXES = torch.tensor([[0, 9.0, 11, 50, 40], [0, 30, 20, 85, 52]])
SHIPPED = Path(mmdet.__file__).parent / ".mim"
SCRIPT_OPTIONS = {
    "model.backbone.init_cfg": None,  # That would be a download.
    "model.test_cfg.rcnn.score_thr": 0,  # It has hardly been trained.
    "randomness.seed": 0,
    "default_hooks.logger.interval": 1,
    "val_evaluator.outfile_prefix": "validated",
    "test_evaluator.outfile_prefix": "tested",
    # The rest make it small.
    "train_cfg.max_epochs": 1,
    "model.train_cfg.rpn_proposal.max_per_img": 20,
    "model.test_cfg.rpn.max_per_img": 20,
    "train_dataloader.dataset.pipeline.2.scale": "(96,96)",
    "val_dataloader.dataset.pipeline.1.scale": "(96,96)",
    "test_dataloader.dataset.pipeline.1.scale": "(96,96)",
}


def by_roi_align(input, rois, offset, size, scale, ratio, gamma):
    """Each bin is a box of its own, which is moved by its offset."""
    corner = rois[:, 1:3, None, None]
    extent = (rois[:, 3:] - rois[:, 1:3])[:, :, None, None]
    cell = extent / torch.tensor(size[::-1]).view(2, 1, 1)
    places = torch.meshgrid(torch.arange(size[1]), torch.arange(size[0]), indexing="xy")
    corner = corner + torch.stack(places) * cell
    if offset is not None:
        corner = corner + gamma * extent * offset
    bins = torch.cat([torch.zeros_like(corner[:, :1]), corner, corner + cell], 1)
    # torchvision's pure PyTorch form has a gradient for the boxes.
    align = torchvision.ops.roi_align.__globals__["_roi_align"]
    pooled = inspect.unwrap(align)(
        input, bins.movedim(1, 3).flatten(0, 2), scale, 1, 1, ratio, True
    )
    return pooled.view(len(rois), *size, -1).movedim(3, 1).contiguous()


def check_the_assertion(model, data):
    """``assert_model_matches`` must pass, and must name the first layer once a fault is planted."""
    for fault in (None, *FAULTS):
        with pytest.MonkeyPatch.context() as patch:
            if fault:
                FAULTS[fault](patch, CONV, "cpu")
            try:
                said = assert_model_matches(model, **data, mode="loss") or "passes"
            except AssertionError as error:
                said = str(error).partition(":")[0]
        expected = "backbone.layer2.0.conv2 is the first layer that differs" if fault else "passes"
        require(said == expected, f"assert_model_matches with {fault or 'no fault'}: {said}")


def build(name):
    """It keeps few proposals, for speed, and boxes of any score, since it has not been trained."""
    config = Config.fromfile(SHIPPED / "configs" / f"{name}.py").model
    if "roi_head" in config:
        config.train_cfg.rpn_proposal.max_per_img = 20
        config.test_cfg.rpn.max_per_img = 20
    config.test_cfg.get("rcnn", config.test_cfg).score_thr = 0
    return MODELS.build(config)


def compare_pooling(name, model, data):
    layer = model.roi_head.bbox_roi_extractor.roi_layers[0]
    maps = torch.randn(1, 256, 16, 24)
    reference = mock.patch.dict(layer.forward.__globals__, deform_roi_pool=by_roi_align)
    compare(name, layer, lambda: layer(maps, BOXES), reference, counted=False)


def compare_attention(name, model, data):
    torch.nn.init.normal_(model.level_embed)  # Until init_weights, it is uninitialised memory.
    compare(name, model, lambda: model(**data, mode="tensor"))


def convolution_reference():
    flat = mock.patch("mmcv.ops.modulated_deform_conv.modulated_deform_conv2d", flat_conv)
    return [*for_mmcv(), flat]


def compare_features(name, model, data):
    compare(name, model, lambda: model.extract_feat(data["inputs"]), *convolution_reference())


def compare_features_and_assertion(name, model, data):
    compare_features(name, model, data)
    check_the_assertion(model.eval(), data)


def compare_head(name, model, data):
    def run():
        return model.bbox_head(model.extract_feat(data["inputs"]))

    compare(name, model, run, *convolution_reference())


def check_training_and_prediction(name, model, data):
    model.zero_grad()
    loss, _log = model.parse_losses(model.train()(**data, mode="loss"))
    loss.backward()
    offsets = [parameter for key, parameter in model.named_parameters() if "offset" in key]
    offsets_learn = any(parameter.grad.any() for parameter in offsets)
    with torch.no_grad():
        found = model.eval()(**data, mode="predict")[0].pred_instances
    require(
        loss.isfinite() and offsets_learn and len(found) > 0,
        f"{name}: loss {loss:.3g}, and {len(found)} boxes predicted",
    )


def check_the_scripts(name):
    """test.py must find the same boxes in the checkpoint that train.py found before it saved."""
    categories = [
        {"id": number, "name": category}
        for number, category in enumerate(CocoDataset.METAINFO["classes"], 1)
    ]
    write_coco(Path("data/coco"), categories)
    config = SHIPPED / "configs" / f"{name}.py"
    options = ["--work-dir=output", "--cfg-options", *assignments(SCRIPT_OPTIONS)]

    run = run_script(SHIPPED / "tools/train.py", config, *options)
    (log,) = Path("output").glob("*/vis_data/scalars.json")
    *_, training, validation = map(json.loads, log.read_text().splitlines())
    run.require(
        0 < training["loss"] < math.inf and validation["coco/bbox_mAP"] >= 0,
        f"train.py: loss {training['loss']:.3g} over {training['step']} steps, "
        f"then box AP {validation['coco/bbox_mAP']:.2g}",
    )

    # The checkpoint holds mmengine's own objects beside the weights.
    checkpoint = "output/epoch_1.pth"
    run = run_script(SHIPPED / "tools/test.py", config, checkpoint, *options, variables=TRUSTING)
    tested = json.loads(Path("tested.bbox.json").read_text())
    validated = json.loads(Path("validated.bbox.json").read_text())
    run.require(
        tested and tested == validated,
        f"test.py: {len(tested)} boxes, against {len(validated)} in train.py's validation",
    )


CONFIGS = {
    "dcn/faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco": compare_features,
    "dcnv2/faster-rcnn_r50-mdconv-c3-c5_fpn_1x_coco": compare_features_and_assertion,
    "dcn/faster-rcnn_r50_fpn_dpool_1x_coco": compare_pooling,
    "dcnv2/faster-rcnn_r50_fpn_mdpool_1x_coco": compare_pooling,
    "vfnet/vfnet_r50-mdconv-c3-c5_fpn_ms-2x_coco": compare_head,
    "dyhead/atss_r50_fpn_dyhead_1x_coco": compare_features,
    "deformable_detr/deformable-detr_r50_16xb2-50e_coco": compare_attention,
}

register_all_modules()
for name, comparison in CONFIGS.items():
    model = build(name)
    data = model.data_preprocessor(demo_mm_inputs(1, [[3, 128, 160]], [2]), training=True)
    comparison(name, model, data)
    check_training_and_prediction(name, model, data)
check_the_scripts("dcn/faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco")
