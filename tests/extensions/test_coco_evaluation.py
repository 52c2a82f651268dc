"""What detectron2's ``_C`` binds beside its convolution, against pycocotools' whole evaluation."""

import copy

import numpy as np
import pytest

from deform_compat.extensions.entry_points.detectron2 import BY_NAME

IMAGES = range(10, 22)
CATEGORIES = (3, 7, 9)  # Nothing is of the last.


@pytest.fixture
def cocoeval():
    return pytest.importorskip("pycocotools.cocoeval", reason="pycocotools is not installed")


def annotation(image, category, box, **more):
    left, top, width, height = box = box.tolist()
    right, bottom = left + width, top + height
    points = [(left + width * i / 17, top + height * (i % 4) / 4, 2) for i in range(17)]
    return {
        "image_id": image,
        "category_id": category,
        "bbox": box,
        "area": width * height,
        "segmentation": [[left, top, right, top, left, bottom]],
        "keypoints": [number for point in points for number in point],
        **more,
    }


def data_set(annotations):
    from pycocotools.coco import COCO

    coco = COCO()
    coco.dataset = {
        "images": [{"id": image, "height": 256, "width": 256} for image in IMAGES],
        "categories": [{"id": category} for category in CATEGORIES],
        "annotations": [{**one, "id": number} for number, one in enumerate(annotations, 1)],
    }
    coco.createIndex()
    return coco


def truths_and_detections():
    """There are crowds and tied scores. Some images lack truths, detections or both."""
    random = np.random.default_rng(0)
    truths, detections = [], []
    for image in IMAGES[1:]:
        for number in range(6):
            category = CATEGORIES[number % 2]
            box = random.uniform(8, 140, 4)
            flags = {"iscrowd": int(number == 4), "num_keypoints": 0 if number == 3 else 17}
            if image != IMAGES[1]:
                truths.append(annotation(image, category, box, **flags))
            for _ in range(0 if image == IMAGES[2] else random.integers(4)):
                near = box * random.uniform(0.9, 1.1, 4)
                detections.append(annotation(image, category, near, score=random.integers(9) / 8))
    return data_set(truths), data_set(detections)


def through_the_extension(evaluator):
    """From the IoUs and the annotations that the evaluator has prepared."""
    params = evaluator.params
    merged = [[category] for category in params.catIds] if params.useCats else [CATEGORIES]

    def instances(annotations, image, categories):
        return [
            BY_NAME["InstanceAnnotation"](
                one["id"], one.get("score", 0.0), one["area"], one.get("iscrowd"), one.get("ignore")
            )
            for category in categories
            for one in annotations[image, category]
        ]

    keys = params.catIds if params.useCats else [-1]
    evaluations = BY_NAME["COCOevalEvaluateImages"](
        params.areaRng,
        params.maxDets[-1],
        params.iouThrs,
        [[evaluator.ious[image, key] for key in keys] for image in IMAGES],
        [[instances(evaluator._gts, image, each) for each in merged] for image in IMAGES],
        [[instances(evaluator._dts, image, each) for each in merged] for image in IMAGES],
    )
    return BY_NAME["COCOevalAccumulate"](params, evaluations)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("bbox", {}),
        ("segm", {}),
        ("keypoints", {}),
        ("bbox", {"useCats": 0}),
        ("segm", {"maxDets": [1, 2, 3], "iouThrs": np.array([0.3, 0.8])}),
    ],
    ids=str,
)
def test_the_evaluation_is_that_of_pycocotools(cocoeval, kind, changes):
    evaluator = cocoeval.COCOeval(*truths_and_detections(), kind)
    vars(evaluator.params).update(changes)
    evaluator.evaluate()
    before = copy.deepcopy(vars(evaluator.params))
    found = through_the_extension(evaluator)
    assert found["params"] is evaluator.params
    np.testing.assert_equal(vars(evaluator.params), before)

    evaluator.accumulate()
    for name in ("counts", "precision", "recall", "scores"):
        np.testing.assert_array_equal(found[name], evaluator.eval[name])
    assert len(np.unique(found["precision"])) > 10


def test_lists_that_do_not_fit_are_refused(cocoeval):
    with pytest.raises(RuntimeError, match="must each list 1 images of 2 categories"):
        BY_NAME["COCOevalEvaluateImages"]([[0, 1]], 1, [0.5], [[[], []]], [[[], []]], [[[]]])
    params = cocoeval.Params("bbox")
    params.imgIds, params.catIds = [1, 2], [1]
    with pytest.raises(RuntimeError, match="got 1 evaluations, expected 8"):
        BY_NAME["COCOevalAccumulate"](params, [BY_NAME["ImageEvaluation"]()])


def test_it_describes_itself_as_no_cuda_build():
    assert "deform_compat" in BY_NAME["get_compiler_version"]()
    assert BY_NAME["get_cuda_version"]() == "not available"
    assert BY_NAME["has_cuda"]() is False
