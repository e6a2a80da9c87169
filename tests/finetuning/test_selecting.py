"""`cmtmae select`."""

import shutil

import torch
from hypothesis import given
from hypothesis import strategies as st

import cmtmae_mm
from cmtmae_mm.finetuning.select import on_sphere, selecting_size, typical_rows
from cmtmae_mm.labels.classes import read_classes
from cmtmae_mm.models import CMTMAEViT
from tests.finetuning.tuning import read_csv
from tests.labels import exports


@given(st.integers(0, 99), st.integers(0, 3))
def test_each_group_gives_one_photo_and_a_labelled_one_none(seed, known):
    generator = torch.Generator().manual_seed(seed)
    groups = torch.arange(6).repeat_interleave(torch.tensor([40, 30, 20, 10, 8, 6]))
    centres = torch.randn(6, 64, generator=generator)
    points = on_sphere(centres[groups] + 0.02 * torch.randn(len(groups), 64, generator=generator))
    labelled = points[torch.searchsorted(groups, torch.arange(known))]
    assert groups[typical_rows(points, labelled, 6 - known, seed)].tolist() == [*range(known, 6)]
    assert len(typical_rows(points, labelled, 20, seed)) == 6 - known  # the rest are near-copies


def test_the_photo_nearest_to_the_centre_is_typical():
    points = torch.randn(200, 8, generator=torch.Generator().manual_seed(0))
    assert typical_rows(points, points[:0], 1, 0) == [
        (points - points.mean(0)).norm(dim=1).argmin()
    ]


def test_the_table_is_filled_in_extended_and_never_lost(
    mini_run, photos, cmtmae, refused, tmp_path
):
    own = shutil.copytree(photos, tmp_path / "my <photos>")
    shutil.copytree(own / "cat", own / "copies")
    first, second = tmp_path / "lists/first.csv", tmp_path / "second.csv"
    for _ in range(2):
        cmtmae("select", mini_run, own, "-n", 4, "-o", first)
    rows = read_csv(first)
    assert {row["label"] for row in rows} == {""}
    assert len({(first.parent / row["path"]).read_bytes() for row in rows}) == 4
    page = first.with_suffix(".html").read_text()
    assert (page.count("image/jpeg"), "<photos>" in page) == (4, False)

    def fill(file):
        paths = [row["path"] for row in read_csv(file)]
        lines = [f"{path};{'person' if 'astronaut' in path else 'cat'}" for path in paths]
        file.write_text("\n".join(["path;label", *lines]))

    fill(first)
    assert read_classes(first).classes == ["cat", "person"]
    assert "has changed" in refused(
        "select", mini_run, own, "-n", 2, "-o", first, "--labelled", first
    )
    chosen = cmtmae_mm.select(mini_run, own, 2, second, labelled=first)
    rows = read_csv(second)
    assert [bool(row["label"]) for row in rows] == [True] * 4 + [False] * len(chosen)
    assert len({(tmp_path / row["path"]).read_bytes() for row in rows}) == 4 + len(chosen) > 4
    assert "it must be 1 to 24" in refused(
        "select", mini_run, own, "-n", 25, "-o", tmp_path / "x.csv"
    )


def test_earlier_labels_keep_their_splits(mini_run, photos, tmp_path):
    splits = {"train": {"a": [("cat", [])], "b": [("dog", [])]}, "test": {"c": [("cat", [])]}}
    for form in (exports.class_folders, exports.class_table):
        labels, output = form(tmp_path / form.__name__, splits), tmp_path / f"{form.__name__}.csv"
        cmtmae_mm.select(mini_run, photos, 1, output, labelled=labels)
        rows = sorted((row["split"], row["label"]) for row in read_csv(output))
        assert rows == [("test", "cat"), ("train", ""), ("train", "cat"), ("train", "dog")]


def test_earlier_labels_may_be_lines_of_path_and_label(mini_run, photos, tmp_path):
    own = shutil.copytree(photos, tmp_path / "my photos")
    (labels := tmp_path / "train.txt").write_text("my photos/cat/0.jpg 3\nmy photos/cat/1.jpg 7\n")
    cmtmae_mm.select(mini_run, own, 1, tmp_path / "next.csv", labelled=labels)
    rows = [(row["path"], row["label"]) for row in read_csv(tmp_path / "next.csv")]
    assert rows[:-1] == [("my photos/cat/0.jpg", "3"), ("my photos/cat/1.jpg", "7")]


def test_a_cpu_shrinks_the_input_only_for_many_photos(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    spec = CMTMAEViT("mini", 224, 16).spec((0.5,) * 3, (0.5,) * 3)
    assert selecting_size(spec, photos=100) is None
    height, width = selecting_size(spec, photos=1_000_000)
    assert height == width < 224
