"""The values of `--cfg-options`, and which `data_root` a data set gets."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mmengine.config import Config, DictAction

from cmtmae_mm import UserError
from cmtmae_mm.cli.configs import overrides
from cmtmae_mm.engine.config import CONFIGS, load_config
from cmtmae_mm.engine.data_root import follow_data_root
from tests.benchmarks.tiny_configs import class_folders


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("dict(classes=('soil','crop','weed'))", {"classes": ("soil", "crop", "weed")}),
        ("[dict(type='EMAHook', momentum=1e-3)]", [{"type": "EMAHook", "momentum": 0.001}]),
        ("traffic light, car", ["traffic light", "car"]),
        ("my photos (2024)", "my photos (2024)"),
        ("{{run}}", "{{run}}"),
    ],
)
def test_an_option_keeps_its_meaning(text, value):
    assert overrides([f"key={text}"]) == {"key": value}


@given(st.lists(st.text(min_size=1), min_size=1).map(tuple))
def test_quoted_names_are_kept_whatever_they_hold(names):
    assert overrides([f"a={names!r}", f"b=dict(c={names!r})"]) == {"a": names, "b": {"c": names}}


@pytest.mark.parametrize(
    "text", ["3", "1e-4", "true", "None", "a,b", "1, 2", "[1,2]", "[(0,a),(1,b)]", "'x'", "[]", ""]
)
def test_a_usual_option_is_read_as_mmengine_reads_it(text):
    assert overrides([f"key={text}"])["key"] == DictAction._parse_iterable(text)


@pytest.mark.parametrize(
    "text", ["dict(classes=(soil,crop))", "f(1,2)", "(1,(2)", "dict(a=exit())"]
)
def test_an_unreadable_option_is_named(text):
    with pytest.raises(UserError, match="Could not read the value of key"):
        overrides([f"key={text}"])


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a config that inherits another, in a folder that has the data sets `a` and `b`."""
    monkeypatch.chdir(tmp_path)
    class_folders(tmp_path / "a", "xy", copies=1)
    class_folders(tmp_path / "b", "xyz", copies=1)

    def config(name, base, *lines):
        (tmp_path / name).write_text("\n".join([f"_base_ = {str(base)!r}", *lines]))
        return tmp_path / name

    return config


def roots(config):
    follow_data_root(config)
    loaders = [config[key] for key in config if key.endswith("_dataloader")]
    return {loader.dataset.data_root for loader in loaders}


def training_root(root):
    return f"train_dataloader = dict(dataset=dict(data_root={root!r}))"


@pytest.mark.parametrize("base", ["mae_vit-mini.py", "benchmarks/linear_vit-mini_imagenette.py"])
def test_the_data_root_that_was_given_last_is_obeyed(write, base, tmp_path):
    first = load_config(write("first.py", CONFIGS / base, 'data_root = "a"'))
    assert roots(first) == {"a"}
    saved = tmp_path / "saved.py"
    first.dump(saved)
    assert roots(load_config(write("second.py", saved, 'data_root = "b"'))) == {"b"}

    under_their_script = Config.fromfile(saved)
    under_their_script.merge_from_dict({"data_root": "b"})
    assert roots(under_their_script) == {"b"}
    if "linear" in base:
        assert (first.model.head.num_classes, under_their_script.model.head.num_classes) == (2, 3)

    assert "b" in roots(load_config(saved, {"train_dataloader.dataset.data_root": "b"}))
    assert "b" in roots(load_config(write("third.py", CONFIGS / base, training_root("b"))))


def test_two_roots_in_one_config_are_refused(write):
    both = write("both.py", CONFIGS / "mae_vit-mini.py", 'data_root = "a"', training_root("b"))
    with pytest.raises(UserError, match=r"data_root is a, but .* is b"):
        roots(load_config(both))
    assert roots(load_config(both, {"data_root": "a"})) == {"a"}


def test_a_data_set_below_the_root_stays_below_it(write):
    lines = 'data_root = "a"', training_root("a/train")
    below = write("below.py", CONFIGS / "mae_vit-mini.py", *lines)
    assert roots(load_config(below)) == {"a/train"}
    assert roots(load_config(below, {"data_root": "b"})) == {"b/train"}


def test_a_metrics_annotations_follow_the_root(write):
    base = CONFIGS / "benchmarks/mask-rcnn_vit-mini_coco.py"
    config = load_config(write("detect.py", base, 'data_root = "a"'))
    assert roots(config) == {"a"}
    assert config.test_evaluator.ann_file == "a/annotations/instances_val2017.json"
