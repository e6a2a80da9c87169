"""`cmtmae pretrain` under SIGKILL. CMTMAE_KILLS=20 gives the long version."""

import os
import random
import signal
import subprocess
import time
from contextlib import suppress

import pytest

from cmtmae_mm.cli import main
from cmtmae_mm.pretraining import pipeline
from tests.forks import Forked
from tests.pretraining.forked_ranks import fork_ranks
from tests.support import ARCH, DECODER, assert_same_bits, final_state

KILLS = int(os.environ.get("CMTMAE_KILLS", 3))
TIMEOUT = 240  # seconds
STEPS_AN_EPOCH = 4


@pytest.fixture(autouse=True)
def tiny_plan(monkeypatch):
    """The real plan with a tiny model, stages of equal length, and a save after every step."""
    real_plan = pipeline.plan

    def plan(*arguments):
        planned = real_plan(*arguments)
        epochs = sum(config.train_cfg.max_epochs for config in planned.stages)
        for config in planned.stages:
            config.model.backbone.arch = ARCH
            config.model.neck.update(DECODER)
            config.train_cfg.max_epochs = epochs / 2
            config.default_hooks.checkpoint.minutes = 0
        return planned

    monkeypatch.setattr(pipeline, "plan", plan)


class Run:
    """The command for one work folder. Each start is a new process."""

    def __init__(self, clip, photos, folder, stage_steps, devices):
        self.folder, self.stage_steps, self.devices = folder, stage_steps, devices
        options = ["--teacher", clip, "--model", "mini", "--image-size", 32, "--batch-size", 4]
        options += ["--epochs", 2 * stage_steps // STEPS_AN_EPOCH, "--devices", devices]
        self.arguments = list(map(str, ["pretrain", photos, "--work-dir", folder, *options]))

    def start(self):
        return Forked(lambda: main(self.arguments))

    def finish(self):
        assert self.start().result() == 0

    def kill_when(self, condition, delay=0):
        process = self.start().process
        try:
            deadline = time.monotonic() + TIMEOUT
            while not condition():
                assert process.is_alive()
                assert time.monotonic() < deadline
                time.sleep(0.001)
            time.sleep(delay)
        finally:
            # A single process's loader workers must end by themselves.
            for pid in family(process.pid) if self.devices > 1 else [process.pid]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            process.join()
        assert process.exitcode == -signal.SIGKILL

    def kill_while_saving(self, step):
        self.kill_when(lambda: self.steps_saved() >= step and any(self.half_written_files()))

    def kill_soon_after(self, step, delay):
        self.kill_when(lambda: self.steps_saved() >= step, delay)

    def steps_saved(self):
        """Counts through both stages."""
        steps = [0]
        for stage, earlier_steps in (("stage1", 0), ("stage2", self.stage_steps)):
            for file in self.folder.glob(f"{stage}/step_*.pth"):
                steps.append(earlier_steps + int(file.stem.removeprefix("step_")))
        return max(steps)

    def half_written_files(self):
        return self.folder.glob("stage?/.step_*.partial")


def family(pid):
    """Returns the process and all of its descendants."""
    children = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True).stdout
    return [pid, *(member for child in children.split() for member in family(int(child)))]


def assert_same_end(killed, whole):
    assert_same_bits(final_state(killed.folder), final_state(whole.folder))
    encoders = [(run.folder / "encoder.safetensors").read_bytes() for run in (killed, whole)]
    assert encoders[0] == encoders[1]
    assert not list(killed.folder.rglob("*.partial"))


def test_a_run_that_is_killed_again_and_again_ends_bit_equal(clip, photos, tmp_path, capfd):
    stage_steps = STEPS_AN_EPOCH * (KILLS + 2)
    killed = Run(clip, photos, tmp_path / "killed", stage_steps, devices=1)
    whole = Run(clip, photos, tmp_path / "whole", stage_steps, devices=1)
    chance = random.Random(0)
    for kill in range(KILLS):
        evenly_spaced = round(2 * stage_steps * (kill + 1) / (KILLS + 1))
        step = max(evenly_spaced, killed.steps_saved() + 1)
        if KILLS > 1 and kill == KILLS // 2:  # between the stages
            killed.kill_when((killed.folder / "stage1/encoder.safetensors").exists)
        elif kill % 3 == 0:
            killed.kill_while_saving(step)
        else:
            killed.kill_soon_after(step, delay=chance.uniform(0, 0.1))
    capfd.readouterr()
    killed.finish()
    assert "Resuming" in capfd.readouterr().out
    whole.finish()
    assert_same_end(killed, whole)


def test_two_ranks_that_are_killed_end_bit_equal(clip, photos, tmp_path, capfd, monkeypatch):
    stage_steps = 3 * STEPS_AN_EPOCH
    killed = Run(clip, photos, tmp_path / "killed", stage_steps, devices=2)
    whole = Run(clip, photos, tmp_path / "whole", stage_steps, devices=2)
    with monkeypatch.context() as patch:
        fork_ranks(patch)
        whole.finish()
        killed.kill_while_saving(stage_steps + 1)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # as the forks had
    capfd.readouterr()
    killed.finish()  # in new interpreters, as a user's ranks are
    assert "Resuming" in capfd.readouterr().out
    assert_same_end(killed, whole)
