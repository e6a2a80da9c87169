"""No photo is both trained on and scored, nor its copy or twin."""

import shutil

from hypothesis import given
from hypothesis import strategies as st

from cmtmae_mm.labels.classes import read_classes
from cmtmae_mm.labels.holdout import hold_out, without
from tests.labels.exports import photo
from tests.labels.reading import read_as_finetune, stems


@given(st.lists(st.integers(0, 4), min_size=6, max_size=60), st.integers(0, 9))
def test_holding_out_loses_no_sample_and_no_class(labels, seed):
    samples = [{"img_path": str(i), "gt_label": label} for i, label in enumerate(labels)]
    train, val = hold_out(samples, seed)
    assert sorted(int(sample["img_path"]) for sample in train + val) == list(range(len(labels)))
    assert {sample["gt_label"] for sample in train} == set(labels)
    assert without(samples, val) == train


def with_boxes(*labels):
    return {"instances": [{"bbox_label": label} for label in labels]}


def test_a_rare_object_is_both_trained_on_and_held_out():
    labels = [[0, 1]] * 2 + [[0]] * 10
    samples = [with_boxes(*classes) for classes in labels]
    for seed in range(20):
        assert [part.count(samples[0]) for part in hold_out(samples, seed)] == [1, 1]
    _, val = hold_out([with_boxes(label) for label in range(10)], seed=0)
    assert len(val) == 2


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 30)), min_size=8), st.integers(0, 9))
def test_twins_and_copies_stay_on_one_side(files, seed):
    samples = [
        {"img_path": f"/{source}_jpg.rf.{index:032x}.jpg", "digest": f"d{content}"}
        for index, (source, content) in enumerate(files)
    ]
    train_samples, val_samples = hold_out(samples, seed)
    train = [files[samples.index(sample)] for sample in train_samples]
    val = [files[samples.index(sample)] for sample in val_samples]
    assert sorted(train + val) == sorted(files)
    assert not any(a[0] == b[0] or a[1] == b[1] for a in train for b in val)


def test_copies_and_twins_of_val_are_not_trained_on(tmp_path, warnings):
    for name in ("cat/a", "cat/b", "dog/c", f"dog/d_jpg.rf.{1:032}", f"cat/d_jpg.rf.{3:032}"):
        photo(tmp_path / f"learn/{name}.png")
    photo(tmp_path / f"score/dog/d_jpg.rf.{2:032}.png")
    shutil.copy(tmp_path / "learn/cat/a.png", tmp_path / "score/dog/other.png")
    labels = read_as_finetune("classify", tmp_path / "learn", tmp_path / "score")
    assert [stem[0] for stem in stems(labels.train)] == ["b", "d", "c"]
    assert "Left out 2 training photos" in warnings()
    assert len(read_classes(tmp_path / "learn").samples) == 5
