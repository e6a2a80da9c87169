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
from cmtmae_mm.labels.objects import decoded
from cmtmae_mm.tasks import TASKS
from cmtmae_mm.tasks.tiles import windows
from cmtmae_mm.weights.checkpoints import read_checkpoint
from tests.finetuning import labelled

sizes = st.tuples(st.integers(1, 300), st.integers(1, 300))


@given(sizes, st.tuples(st.integers(32, 90), st.integers(32, 90)), st.integers(0, 9))
def test_stitched_masks_have_no_seams(size, tile, seed):
    structures = pytest.importorskip("mmseg.structures")
    logits = torch.randn(3, *size, generator=torch.Generator().manual_seed(seed))

    def run(window):
        own = logits[:, window.top : window.bottom, window.left : window.right]
        return structures.SegDataSample(seg_logits=PixelData(data=own))

    found = TASKS["segment"](list("abc")).stitch(windows(size, tile), run)
    assert torch.equal(found.pred_sem_seg.data[0].long(), logits.argmax(0))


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

    def run(window):
        own = boxes.clip(np.tile(window[:2], 2), np.tile(window[2:], 2)) - np.tile(window[:2], 2)
        own = own[(own[:, 2:] > own[:, :2]).all(1)]
        masks = torch.zeros(len(own), window.bottom - window.top, window.right - window.left).bool()
        for mask, (left, top, right, bottom) in zip(masks, own, strict=True):
            mask[top:bottom, left:right] = True
        parts = dict(
            scores=torch.tensor(random.random(len(own))), labels=torch.zeros(len(own)).long()
        )
        found = InstanceData(bboxes=torch.tensor(own).float(), masks=masks, **parts)
        return structures.DetDataSample(pred_instances=found)

    found = TASKS["detect"](["a"]).stitch(windows((280, 370), (64, 80)), run).pred_instances
    assert sorted(found.bboxes.tolist()) == sorted(boxes.tolist())
    for (left, top, right, bottom), runs in zip(
        found.bboxes.int().tolist(), found.runs, strict=True
    ):
        assert (
            decoded(runs).sum()
            == decoded(runs)[top:bottom, left:right].sum()
            == (right - left) * (bottom - top)
        )


@given(sizes, st.tuples(st.integers(32, 90), st.integers(32, 90)))
def test_tiles_cover_the_photo(size, tile):
    seen = np.zeros(size, int)
    for window in chain(*windows(size, tile)):
        assert window.of(seen).shape == tuple(np.minimum(size, tile))
        window.of(seen)[:] += 1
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
    key = TASKS[task].first_figure()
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
