"""`cmtmae pretrain` under SIGKILL. CMTMAE_KILLS=20 gives the long version."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from tests.support import assert_same_bits, final_state, run

KILLS = int(os.environ.get("CMTMAE_KILLS", 3))
# The real command, saving after every step, and with stages of equal length.
COMMAND = """
import sys
from cmtmae_mm.cli import main
from cmtmae_mm.pretraining import pipeline

def plan(*arguments, original=pipeline.plan):
    chosen = original(*arguments)
    epochs = sum(config.train_cfg.max_epochs for config in chosen.stages)
    for config in chosen.stages:
        config.train_cfg.max_epochs = epochs / 2
        config.default_hooks.checkpoint.minutes = 0
    return chosen

pipeline.plan = plan
sys.exit(main(sys.argv[1:]))
"""


def command(clip, photos, folder, steps, devices):
    options = ["--teacher", clip, "--epochs", steps // 4, "--batch-size", 4, "--image-size", 32]
    options += ["--devices", devices, "--model", "mini"]
    return list(
        map(
            str, [sys.executable, "-c", COMMAND, "pretrain", photos, "--work-dir", folder, *options]
        )
    )


def family(pid):
    listing = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True).stdout
    return [pid, *(member for child in listing.split() for member in family(int(child)))]


def steps_saved(folder, per_stage):
    found = folder.glob("stage?/step_*.pth")
    return max(
        (per_stage * (int(p.parent.name[-1]) - 1) + int(p.stem[5:]) for p in found), default=0
    )


def kill_when(arguments, moment, delay, number=signal.SIGKILL):
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL) as process:
        deadline = time.monotonic() + 240
        while not moment():
            assert process.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.001)
        time.sleep(delay)
        for pid in (
            family(process.pid)
            if arguments[arguments.index("--devices") + 1] != "1"
            else [process.pid]
        ):
            with suppress(ProcessLookupError):
                os.kill(pid, number)
    return process.returncode


@pytest.mark.parametrize(("devices", "kills"), [(1, KILLS), (2, 1)])
def test_killed_runs_end_bit_equal(clip, photos, tmp_path, devices, kills):
    per_stage, chance = 4 * (kills + 2), random.Random(0)
    broken, whole = (
        command(clip, photos, tmp_path / name, 2 * per_stage, devices) for name in "ab"
    )
    folder = tmp_path / "a"
    for kill in range(kills):
        target = max(
            round(2 * per_stage * (kill + 1) / (kills + 1)), steps_saved(folder, per_stage) + 1
        )

        def reached(target=target):
            return steps_saved(folder, per_stage) >= target

        def saving(reached=reached):
            return reached() and any(folder.glob("stage?/.step_*.partial"))

        if kills > 1 and kill == kills // 2:  # the stage switch
            code = kill_when(broken, (folder / "stage1" / "encoder.safetensors").exists, 0)
        elif kill % 3 == 0:
            code = kill_when(broken, saving, 0)
        else:
            code = kill_when(broken, reached, chance.uniform(0, 0.3))
        assert code == -signal.SIGKILL
    assert "Resuming" in run(*broken)
    run(*whole)
    assert_same_bits(final_state(folder), final_state(tmp_path / "b"))
    assert (folder / "encoder.safetensors").read_bytes() == (
        tmp_path / "b/encoder.safetensors"
    ).read_bytes()
    assert not list(folder.rglob("*.partial"))
