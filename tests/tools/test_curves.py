import sys

import curves
from PIL import Image


def test_stage_2s_steps_follow_stage_1s():
    history = [dict(stage=1, step=5, loss=2.0), dict(stage=2, step=3, loss=1.0, val_knn=9.0)]
    found = curves.curves_of(history)
    assert (found["loss"], found["val_knn"]) == ([(5, 2.0), (8, 1.0)], [(8, 9.0)])


def test_a_run_is_drawn_over_the_shipped_references(mini_run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["curves.py", str(mini_run), "-o", str(tmp_path / "out.png")])
    curves.main()
    assert Image.open(tmp_path / "out.png").size == (810, 540)
