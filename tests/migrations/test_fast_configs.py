"""A run that began under mini's earlier `fast` configs keeps their recipe under today's."""

from pathlib import Path

import pytest

from cmtmae_mm import migrations
from cmtmae_mm.engine.config import CONFIGS, load_config
from cmtmae_mm.errors import Interrupted
from tests.support import ARCH, assert_same_bits, final_state, stop_at, train

TEACHER = Path(__file__).with_name("released") / "v2/start.safetensors"
EARLIER_CONFIG = """
_base_ = {base!r}
model = dict(head=dict(visible_weight=1.0), masker=dict(predicted=1 / 3), suit_mini=False)
train_cfg = dict(store=dict(times_seen=8, steps=50, gib=2))
optim_wrapper = dict(optimizer=dict(type="MuonAdamW", lr=3e-3, ns_steps=3))
"""


def name_of(stage):
    return f"cmtmae_vit-mini_fast_stage{stage}.py"


@pytest.fixture
def earlier(tmp_path):
    """Writes a stage's earlier config under the shipped name, and returns its file."""

    def write(stage):
        file = tmp_path / name_of(stage)
        base = CONFIGS / f"cmtmae_vit-mini_stage{stage}.py"
        file.write_text(EARLIER_CONFIG.format(base=str(base)))
        return file

    return write


def tiny(photos, folder):
    """Returns options that leave the recipe alone. Its five epochs are then five steps."""
    return {
        "data_root": str(photos),
        "work_dir": str(folder),
        "model.backbone": dict(arch=dict(ARCH, _delete_=True), img_size=32),
        "model.target_generator.name": str(TEACHER),
        "default_hooks.monitor": None,
    }


def as_flags(options):
    return ["--cfg-options", *(f"{key}={value}" for key, value in options.items())]


def test_it_resumes_again_and_again_to_its_own_end(earlier, photos, tmp_path, cmtmae, refused):
    train(load_config(earlier(1), tiny(photos, tmp_path / "whole")))
    options = tiny(photos, tmp_path / "stopped")
    with pytest.raises(Interrupted):
        train(load_config(earlier(1), options), stop_at(2))
    with pytest.raises(Interrupted):  # which saves its config again
        train(load_config(name_of(1), options), stop_at(3))

    command = ["train", f"configs/{name_of(1)}", *as_flags(options)]
    assert "lr was 0.003 and is now 0.01" in refused(*command, "optim_wrapper.optimizer.lr=0.01")
    cmtmae(*command)
    assert_same_bits(final_state(tmp_path / "stopped"), final_state(tmp_path / "whole"))


@pytest.mark.parametrize(("stage", "saved_stage"), [(1, 1), (2, 2), (2, 1)])
def test_todays_config_becomes_the_earlier_one(earlier, stage, saved_stage):
    config, expected = load_config(name_of(stage)), load_config(earlier(stage))
    assert migrations.keep_saved_recipe(config, load_config(earlier(saved_stage)))
    assert config.optim_wrapper.pop("paramwise_cfg") == {}
    expected.recipe = "fast"
    if stage == 2:
        expected.model.stage1_from = "work_dirs/cmtmae_vit-mini_fast_stage1"
    assert config.to_dict() == expected.to_dict()


@pytest.mark.parametrize("name", [name_of(1), name_of(2), "cmtmae_vit-b_fast_stage1.py"])
def test_a_run_that_began_under_todays_config_is_left_alone(name):
    config = load_config(name)
    assert not migrations.keep_saved_recipe(config, load_config(name))
    assert config.to_dict() == load_config(name).to_dict()
