"""The scores of boxes and masks equal pycocotools', which compares every pair."""

import copy

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from cmtmae_mm.labels.shapes import corners_of
from cmtmae_mm.tasks.detect import matching, scores
from cmtmae_mm.tasks.detect.matching import Objects
from cmtmae_mm.tasks.detect.scores import BoxScorer, as_coco

coco = pytest.importorskip("pycocotools.coco")
cocoeval = pytest.importorskip("pycocotools.cocoeval")
masks = pytest.importorskip("pycocotools.mask")

SIDE, CLASSES = 16, 2
PHOTOS = [{"width": SIDE, "height": SIDE}] * 2


def objects(last):
    """On a coarse grid, so that scores and overlaps tie, and IoUs fall on the thresholds."""
    corner, side = st.integers(0, 2), st.sampled_from([0, 4, 5, 6, 8, 10])
    return st.lists(st.tuples(*[st.integers(0, 1)] * 2, corner, corner, side, side, last))


def entry(photo, label, x, y, width, height, **more):
    """Its mask is the lower left half of its box."""
    box = [x, y, x + width, y + height]
    corners = corners_of(box)
    return as_coco(photo, label, box, [corners[:2] + corners[4:]], **more)


def official(truth, found, kind, **settings):
    sets = coco.COCO(), coco.COCO()
    for api, entries in zip(sets, copy.deepcopy((truth, found)), strict=True):
        api.dataset = {
            "images": [{"id": index, **photo} for index, photo in enumerate(PHOTOS)],
            "categories": [{"id": label} for label in range(CLASSES)],
            "annotations": [{"id": key, "area": 1, **each} for key, each in enumerate(entries, 1)],
        }
        api.createIndex()
    evaluation = cocoeval.COCOeval(*sets, kind)
    vars(evaluation.params).update(areaRng=[[0, 1e10]], **settings)
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation


HIDDEN = [(0, 0, 2, 2, 4, 4, 0.9)] * 100 + [(0, 0, 0, 0, 10, 10, 0.6)]  # only the last is right


@given(objects(st.sampled_from([0, 0, 0, 1])), objects(st.sampled_from([0.3, 0.6, 0.9])))
@example([(0, 0, 0, 0, 10, 10, 0)], HIDDEN)
@example([(0, 0, 0, 0, 10, 10, 0)] * 101, HIDDEN)
def test_precision_and_confusion_are_those_of_pycocotools(true_rows, found_rows):
    truth = [entry(*row[:-1], iscrowd=row[-1]) for row in true_rows]
    found = [entry(*row[:-1], score=row[-1]) for row in found_rows]
    for each in found:
        each["segmentation"] = masks.merge(masks.frPyObjects(each["segmentation"], SIDE, SIDE))
    scorer = BoxScorer(Objects.of(truth), PHOTOS, CLASSES)
    limit = 1000 if len(truth) > 100 else 100
    for kind, judge in (("bbox", scorer.judge_boxes), ("segm", scorer.judge_masks)):
        expected = official(truth, found, kind, maxDets=[limit]).eval["precision"][..., 0, 0]
        ours = np.nan_to_num(scorer.precision(judge(Objects.of(found))), nan=-1)
        np.testing.assert_allclose(ours, expected.mean(1), atol=1e-12)

    confusion = np.zeros((CLASSES + 1, CLASSES + 1), int)
    true_class = [CLASSES, *(each["category_id"] for each in truth)]  # by id, where 0 is none
    for photo in filter(None, official(truth, found, "bbox", useCats=0, maxDets=[1000]).evalImgs):
        rows = zip(photo["dtIds"], photo["dtMatches"][0], photo["dtIgnore"][0], strict=True)
        for key, match, is_ignored in rows:
            confusion[true_class[int(match)], found[key - 1]["category_id"]] += not is_ignored
        rows = zip(photo["gtIds"], photo["gtMatches"][0], photo["gtIgnore"], strict=True)
        for key, match, is_ignored in rows:
            confusion[true_class[key], CLASSES] += not (match or is_ignored)
    assert scorer.mistakes(Objects.of(found))[0].tolist() == confusion.tolist()


def test_only_neighbours_are_compared(monkeypatch):
    touching, pairs = matching._touching, []

    def counting(*arguments):
        indices = touching(*arguments)
        pairs.append(indices.shape[1])
        return indices

    monkeypatch.setattr(matching, "_touching", counting)
    places = [(10 * x, 10 * y) for x in range(50) for y in range(40)]
    truth = [entry(0, 0, x, y, 12, 12, iscrowd=0) for x, y in places]
    found = [entry(0, 0, x, y, 12, 12, score=0.9) for x, y in places]
    scorer = BoxScorer(Objects.of(truth), PHOTOS, 1)
    assert scorer.precision(scorer.judge_boxes(Objects.of(found))).min() == 1
    assert pairs == [len(places)]


def test_piled_boxes_of_any_shape_have_the_overlaps_of_pycocotools():
    random = np.random.default_rng(0)
    boxes = random.uniform((0, 0, 2, 2), (60, 60, 40, 40), (2, 1500, 4))
    is_crowd = random.random(1500) < 0.05
    found = [entry(0, 0, *box) for box in boxes[0]]
    truth = [
        entry(0, 0, *box, iscrowd=crowd) for box, crowd in zip(boxes[1], is_crowd, strict=True)
    ]
    overlaps = matching.box_overlaps(Objects.of(found), Objects.of(truth))
    ours = np.zeros((1500, 1500))
    ours[overlaps.found, overlaps.true] = overlaps.ious
    expected = masks.iou(*boxes, is_crowd)
    np.testing.assert_allclose(ours, np.where(expected >= 0.5, expected, 0), atol=1e-12)


@pytest.mark.parametrize("at_once", [3, 100])
def test_each_resample_counts_its_photos_as_often_as_they_were_drawn(monkeypatch, at_once):
    """Each photo has one object. The second photo's is found after a false box."""
    monkeypatch.setattr(scores, "VALUES_AT_ONCE", at_once)
    is_right, photos = np.array([True, False, True]), np.array([0, 1, 1])
    draws = np.array([[1, 1], [2, 0], [0, 2]])
    both_once = (51 * 1 + 50 * 2 / 3) / 101  # of COCO's recalls, 51 are a half or less
    precisions = scores._coco_precision(is_right, photos, draws, truths=draws.sum(1))
    assert precisions == pytest.approx([both_once, 1, 1 / 2])
