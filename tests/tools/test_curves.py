import curves
import pytest
from PIL import Image


def test_stage_2s_steps_follow_stage_1s():
    history = [dict(stage=1, step=5, loss=2.0), dict(stage=2, step=3, loss=1.0, val_knn=9.0)]
    points = curves.curves_of(history)
    assert points["loss"] == [(5, 2.0), (8, 1.0)]
    assert points["val_knn"] == [(8, 9.0)]


def test_a_run_is_drawn_over_the_shipped_references(mini_run, tmp_path):
    curves.main([str(mini_run), "-o", str(tmp_path / "out.png")])
    assert Image.open(tmp_path / "out.png").size == (810, 540)


def test_a_folder_without_a_run_is_the_users_mistake(tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        curves.main([str(tmp_path), "-o", str(tmp_path / "out.png")])
    assert stop.value.code == 2
    assert "holds no whole checkpoint" in capsys.readouterr().err
