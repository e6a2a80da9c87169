"""What `load_from` and `resume` do, and that no run overwrites another."""

import shutil

import pytest

from cmtmae_mm import UserError
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.weights.checkpoints import read_checkpoint
from tests.benchmarks.tiny_configs import class_folders, tiny_config
from tests.support import Watch, assert_same_bits, copy_state, final_state, run_config, train


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def test_load_from_trains_every_step_from_those_weights(clip, photos, trained, tmp_path):
    """The config says `resume = True`, as those that releases saved do."""
    run_config(clip, photos, tmp_path, options={"resume": True}).dump(tmp_path / "saved.py")
    weights = trained / "stage1/step_8.pth"
    config = load_config(tmp_path / "saved.py", {"load_from": str(weights)})
    watch = Watch(lambda runner: (runner.iter, copy_state(runner.model)))
    train(config, watch)
    assert [step for step, _ in watch.seen] == list(range(9))
    assert_same_bits(watch.seen[0][1], final_state(weights))

    again = Watch(lambda runner: runner.iter)
    train(config, again)
    assert again.seen == [8]
    config.load_from = str(tmp_path / "stage1/step_8.pth")
    with pytest.raises(UserError, match=r"load_from=.* would be ignored"):
        train(config)


@pytest.fixture
def probe(tmp_path):
    """The file of a linear probe's config."""
    data = class_folders(tmp_path / "data", ["dark", "light"])
    tiny_config("linear", data, tmp_path).dump(tmp_path / "probe.py")
    return tmp_path / "probe.py"


def test_a_downstream_run_keeps_its_checkpoints_and_its_config(probe, tmp_path, cmtmae, refused):
    cmtmae("train", probe)
    run = tmp_path / "run"
    elsewhere = shutil.copy(run / "epoch_1.pth", tmp_path)
    before = contents(run)
    other = ["--cfg-options", "randomness.seed=1"]
    assert "holds an earlier run" in refused("train", probe, *other)
    assert "holds an earlier run" in refused("train", probe, *other, f"load_from={elsewhere}")
    assert "holds an earlier run" in refused("train", probe, "--resume", elsewhere)
    cmtmae("test", probe, elsewhere, *other)
    assert contents(run) == before

    (run / "last_checkpoint").unlink()
    cmtmae("train", probe, "--resume", "--cfg-options", "train_cfg.max_epochs=2")
    assert (run / "epoch_1.pth").read_bytes() == before["epoch_1.pth"]
    assert read_checkpoint(run).step == 4


def test_load_from_takes_a_model_of_another_input_size(probe, tmp_path, cmtmae):
    cmtmae("train", probe)
    options = ["model.backbone.img_size=24", f"load_from={tmp_path / 'run/epoch_1.pth'}"]
    cmtmae("train", probe, "--work-dir", tmp_path / "larger", "--cfg-options", *options)
    small, large = (final_state(tmp_path / name) for name in ("run", "larger"))
    assert large.pop("backbone.pos_embed").shape[1] == 1 + 3 * 3
    frozen = [name for name in large if name.startswith("backbone.")]
    assert_same_bits({name: large[name] for name in frozen}, {name: small[name] for name in frozen})


def test_resume_keeps_load_from_where_nothing_is_saved_yet(probe, refused):
    assert "absent.pth" in refused(
        "train", probe, "--resume", "--cfg-options", "load_from=absent.pth"
    )


def test_a_saved_config_reads_back_whatever_its_paths_hold(tmp_path):
    folder = tmp_path / "{{ fileDirname }} {{$HOME:x}} {{{_base_.model}}}"
    config = tiny_config("linear", class_folders(folder, ["{{a}}", "b"]), folder)
    train(config)
    saved = load_config(folder / "run/linear_vit-mini_imagenette.py")
    assert (saved.work_dir, saved.data_root) == (str(folder / "run"), str(folder))
