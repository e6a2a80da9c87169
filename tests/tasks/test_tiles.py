"""Small things in large images."""

import json
from itertools import chain

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.structures import InstanceData, PixelData
from PIL import Image

import cmtmae_mm
from cmtmae_mm.labels.shapes import decode_rle
from cmtmae_mm.tasks import TASKS
from cmtmae_mm.tasks.tiles import tile_rows
from cmtmae_mm.weights.checkpoints import read_checkpoint
from tests.finetuning import labelled

photo_sizes = st.tuples(st.integers(1, 300), st.integers(1, 300))
tile_sizes = st.tuples(st.integers(32, 90), st.integers(32, 90))


def stitched(task, rows, predict, keeps_probabilities=False):
    stitcher = TASKS[task].tiler.stitcher(rows, {}, keeps_probabilities)
    for tile in chain(*rows):
        stitcher.add(tile, predict(tile))
    return stitcher.finish()


def segmented(logits):
    return pytest.importorskip("mmseg.structures").SegDataSample(seg_logits=PixelData(data=logits))


@given(photo_sizes, tile_sizes, st.integers(0, 9))
def test_tiles_that_agree_give_the_whole_photos_mask(size, tile_size, seed):
    logits = torch.randn(3, *size, generator=torch.Generator().manual_seed(seed))

    def predict(tile):
        return segmented(logits[:, tile.top : tile.bottom, tile.left : tile.right])

    whole = stitched("segment", tile_rows(size, tile_size), predict)
    assert torch.equal(whole.pred_sem_seg.data[0].long(), logits.argmax(0))


def test_stitched_masks_have_no_seams():
    """Neighbouring tiles are sure of opposite classes, so a hard edge would jump by a half."""
    rows = tile_rows((160, 160), (64, 64))
    labels = {tile: number % 2 for number, tile in enumerate(chain(*rows))}

    def predict(tile):
        logits = torch.zeros(2, tile.height, tile.width)
        logits[labels[tile]] = 10
        return segmented(logits)

    whole = stitched("segment", rows, predict, keeps_probabilities=True)
    probabilities = whole.seg_logits.data.float().softmax(0)[1]
    assert probabilities.min() < 0.01 and probabilities.max() > 0.99
    assert probabilities.diff(dim=0).abs().max() < 0.15
    assert probabilities.diff(dim=1).abs().max() < 0.15


@given(st.integers(0, 999), st.sampled_from([8, 30, 90]))
def test_each_object_is_found_once_and_whole(seed, largest):
    """Each tile sees exactly its part of each object. The largest fit in no tile."""
    structures, random = pytest.importorskip("mmdet.structures"), np.random.default_rng(seed)
    cells = np.array(
        [(x, y) for x in range(0, 270, largest + 2) for y in range(0, 180, largest + 2)]
    )
    sides = random.integers(4, largest + 1, cells.shape)
    corners = cells + random.integers(0, largest - sides + 1)
    boxes = np.hstack([corners, corners + sides])[random.permutation(len(cells))[:12]]

    def predict(tile):
        top_left, bottom_right = np.tile(tile[:2], 2), np.tile(tile[2:], 2)
        parts = boxes.clip(top_left, bottom_right) - top_left
        parts = parts[(parts[:, 2:] > parts[:, :2]).all(1)]
        masks = torch.zeros(len(parts), tile.height, tile.width).bool()
        for mask, (left, top, right, bottom) in zip(masks, parts, strict=True):
            mask[top:bottom, left:right] = True
        instances = InstanceData(
            bboxes=torch.tensor(parts).float(),
            masks=masks,
            scores=torch.tensor(random.random(len(parts))),
            labels=torch.zeros(len(parts)).long(),
        )
        return structures.DetDataSample(pred_instances=instances)

    objects = stitched("detect", tile_rows((280, 370), (64, 80)), predict).pred_instances
    assert sorted(objects.bboxes.tolist()) == sorted(boxes.tolist())
    for box, runs in zip(objects.bboxes.int().tolist(), objects.runs, strict=True):
        left, top, right, bottom = box
        mask = decode_rle(runs)
        assert mask.sum() == mask[top:bottom, left:right].sum() == (right - left) * (bottom - top)


@given(photo_sizes, tile_sizes)
def test_tiles_cover_the_photo(size, tile_size):
    seen = np.zeros(size, int)
    for tile in chain(*tile_rows(size, tile_size)):
        assert tile.of(seen).shape == tuple(np.minimum(size, tile_size))
        tile.of(seen)[:] += 1
    assert seen.all()


def specks(root, task, count, seed):
    """Red squares of 12 px in photos of 400 x 320, as masks and as boxes."""
    random, rows = np.random.default_rng(seed), []
    for index in range(count):
        photo, mask = Image.new("RGB", (400, 320), "grey"), Image.new("L", (400, 320))
        for x, y in random.integers(0, 170, (2, 2)) * [1, 1.8] + [[0, 0], [200, 0]]:
            photo.paste("red", box := (int(x), int(y), int(x) + 12, int(y) + 12))
            mask.paste(255, box)
            rows.append(f"0 {(box[0] + 6) / 400} {(box[1] + 6) / 320} {12 / 400} {12 / 320}")
        labelled.save(photo, root / f"images/{index}.png")
        if task == "segment":
            labelled.save(mask, root / f"masks/{index}.png")
        else:
            labelled.write(root / f"labels/{index}.txt", "\n".join(rows[-2:]))
    return root


@pytest.mark.parametrize("task", ["segment", "detect"])
def test_small_objects_are_learnt_and_found_in_tiles(
    tuned, encoder, cmtmae, refused, tmp_path, task
):
    tuned(task)
    train, val = specks(tmp_path / "train", task, 6, 0), specks(tmp_path / "val", task, 2, 1)
    command = "finetune", task, encoder, "--train", train, "--val", val, "--image-size", "56x70"
    shown = cmtmae(*command, "--epochs", 8, "--work-dir", run := tmp_path / "run")
    assert "Tiles     56x70 px, since small objects of 12 px would shrink to 2.1" in shown
    record = read_checkpoint(run / "model.safetensors").record
    assert record.task["tile"] == [56, 70]
    tiled, whole = (cmtmae_mm.evaluate(run, val, tile=tile) for tile in (None, "off"))
    assert tiled == json.loads((run / "scores.json").read_text())
    key = TASKS[task].main_figure()
    assert tiled[key] > whole[key] + 20
    cmtmae("predict", run, val / "images", "-o", tmp_path / "out", "--tile", "112x140", "--show")
    assert "none (--tile off), though small" in cmtmae(
        *command, "--epochs", 1, "--tile", "off", "--work-dir", tmp_path / "off"
    )
    assert "32 px or more" in refused(
        "predict", run, val / "images", "-o", tmp_path / "out", "--tile", 2
    )


def test_a_classifier_refuses_tiles(tuned, refused, tmp_path):
    root = tuned("classify")
    assert "whole photo" in refused(
        "predict", root / "run", root / "val", "-o", tmp_path, "--tile", 64
    )
