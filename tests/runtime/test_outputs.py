"""A command replaces only what it wrote, if that is unchanged."""

import os

import pytest

from cmtmae_mm import UserError
from cmtmae_mm.runtime.outputs import Outputs, output_files, output_folder


def write(path, text, **options):
    with output_files("test", path) as folder, folder.write(path.name, **options) as partial:
        partial.write_text(text)


def test_an_output_is_replaced_until_the_user_changes_it(tmp_path):
    file = tmp_path / "scores.json"
    file.touch()  # as `mktemp` leaves it
    write(file, "first")
    write(file, "second")
    assert file.read_text() == "second"
    file.write_text("corrected")
    with pytest.raises(UserError, match="has changed"):
        write(file, "third")
    assert file.read_text() == "corrected"


def test_nothing_else_is_replaced_and_a_refusal_leaves_no_record(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "classes.json").write_text('{"cat": 0.5}')
    (tmp_path / "link").symlink_to("absent")
    write(tmp_path / "labelled.csv", "cat", is_replaceable=False)
    names = {"pipe", "classes.json", "link", "labelled.csv"}
    for name in names:
        with pytest.raises(UserError, match="did not write"):
            write(tmp_path / name, "new")
    assert set(os.listdir(tmp_path)) == names


def test_a_run_that_writes_other_names_keeps_the_record_of_earlier_ones(tmp_path):
    for name in ("a", "b", "a"):
        with output_folder(tmp_path, Outputs("davis", ".record", (name,))) as folder:
            folder.write_text(name, name)
    assert sorted(os.listdir(tmp_path)) == [".record", "a", "b"]


def test_a_run_that_fails_halfway_can_be_run_again(tmp_path):
    outputs = Outputs("predict", ".record", ("masks",))
    with pytest.raises(KeyboardInterrupt), output_folder(tmp_path, outputs) as folder:
        folder.write_text("masks/a", "a")
        raise KeyboardInterrupt
    with output_folder(tmp_path, outputs) as folder:
        folder.write_text("masks/b", "b")
    assert os.listdir(tmp_path / "masks") == ["b"]
