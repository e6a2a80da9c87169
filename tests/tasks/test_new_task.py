"""A new task is one file and one line. regression.py is such a file."""

import json

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import r2_score

import cmtmae_mm
from cmtmae_mm.tasks import TASKS
from tests.finetuning import labelled
from tests.finetuning.tuning import read_csv, scores
from tests.tasks.regression import Regress

TRAIN_SHARES, VAL_SHARES = np.linspace(0, 1, 12), np.linspace(0.1, 0.9, 4)


def write_labels(table, shares):
    """Writes photos that are red from the top down to a share of their height."""
    lines = ["path,red"]
    for number, share in enumerate(shares):
        photo = Image.new("RGB", (28, 28), "blue")
        photo.paste("red", (0, 0, 28, round(28 * share)))
        labelled.save(photo, table.with_suffix("") / f"{number}.png", dpi=(len(shares), 1))
        lines.append(f"{table.stem}/{number}.png,{share}")
    return labelled.write(table, "\n".join(lines))


@pytest.fixture(scope="module")
def root(encoder, tmp_path_factory):
    """A folder with `train.csv`, `val.csv` and the finished `run`, while the task is registered."""
    root = tmp_path_factory.mktemp("regress")
    train = write_labels(root / "train.csv", TRAIN_SHARES)
    val = write_labels(root / "val.csv", VAL_SHARES)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(TASKS, "regress", Regress)  # the one line
        options = dict(work_dir=root / "run", epochs=30, batch_size=2, image_size=28)
        cmtmae_mm.finetune("regress", encoder, train, val, **options)
        yield root


def test_it_learns_and_all_commands_agree(root, cmtmae, tmp_path):
    assert scores(root)["r2"] > 80
    assert "R2" in (root / "run/report.html").read_text()
    shown = cmtmae("evaluate", root / "run", root / "val.csv", "-o", tmp_path / "scored", "--json")
    assert json.loads(shown) == scores(root)

    cmtmae("predict", root / "run", root / "val", "-o", tmp_path, "--show")
    values = [float(row["value"]) for row in read_csv(tmp_path / "predictions.csv")]
    assert 100 * r2_score(VAL_SHARES, values) == pytest.approx(scores(root)["r2"])
    assert len(list((tmp_path / "shown").iterdir())) == len(VAL_SHARES)
    assert cmtmae_mm.load_model(root / "run")(root / "val/0.png").value == pytest.approx(values[0])


def test_the_command_takes_it_and_holds_photos_out(root, encoder, cmtmae, tmp_path):
    options = "--train", root / "train.csv", "--epochs", 1, "--work-dir", tmp_path
    shown = cmtmae("finetune", "regress", encoder, *options)
    assert "10 to train on, 2 held out" in shown
    assert "Flips     not checked for `regress`" in shown
    assert "in percent: R2" in shown


def test_what_it_lacks_is_refused(root, encoder, refused, tmp_path):
    finetune = "finetune", "regress", encoder, "--train", root / "train.csv", "--work-dir", tmp_path
    assert "cannot learn from a teacher" in refused(*finetune, "--unlabelled", root / "val")
    assert "sees the whole photo" in refused(*finetune, "--tile", 64)
    assert "--multi-label is for `classify`" in refused(*finetune, "--multi-label")
    predict = "predict", root / "run", root / "val", "-o", tmp_path
    assert "takes no --threshold" in refused(*predict, "--threshold", 0.5)
    assert "is for a classifier" in refused(*predict, "--probabilities")
    assert "--encoder-only" in refused("export", root / "run", "--to", "onnx", "-o", tmp_path)
    assert not list(tmp_path.iterdir())
