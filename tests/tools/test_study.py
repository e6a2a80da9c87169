import json

import pytest
import study
from ablation.summary import table

from cmtmae_mm import UserError
from cmtmae_mm.weights.checkpoints import read_checkpoint


def test_arms_take_equal_steps_share_their_work_and_resume(
    clip, photos, tmp_path, monkeypatch, capsys
):
    def run(*more):
        options = ["--train", photos, "--val", photos, "--teacher", clip, "--work-dir", tmp_path]
        options += [
            "--epochs",
            2,
            "--batch-size",
            8,
            "--seeds",
            1,
            "--arms",
            "untrained",
            "both",
            *more,
        ]
        monkeypatch.setattr("sys.argv", ["study.py", *map(str, options)])
        study.run_study(study.parse_arguments())
        return capsys.readouterr().out

    assert run().count("Storing the teacher") == 1
    out = run("pixel-mae", "alpha-1")
    assert "both, seed 0" not in out
    assert "Storing the teacher" not in out
    steps = {
        str(p.parent.relative_to(tmp_path)): read_checkpoint(p).run["steps"]
        for p in tmp_path.rglob("*.pth")
    }
    assert steps == {
        "both/seed0_stage1": 2,
        "both/seed0_stage2": 2,
        "alpha-1/seed0_stage2": 2,
        "pixel-mae/seed0_stage1": 4,
    }
    assert (
        "loss_teacher" not in read_checkpoint(tmp_path / "alpha-1/seed0_stage2").run["history"][-1]
    )
    assert len(json.loads((tmp_path / "results.json").read_text())["arms"]) == 4
    with pytest.raises(UserError, match="--epochs was 2"):
        run("--epochs", 4)


def test_the_table_gives_mean_and_spread():
    runs = [dict(knn=60, linear=70, davis=50), dict(knn=62, linear=70), dict(knn=64, linear=70)]
    assert (
        table({"both": runs}).splitlines()[2]
        == "| both | 3 | 62.0 ± 2.0 | 70.0 ± 0.0 | 50.0 |  | 79.8 |"
    )
