"""Pre-training in several processes, through the launcher scripts."""

import os
import shutil
from itertools import pairwise

import torch
from torch.testing import assert_close

from tests.engine.launchers import launch, launch_on_two_nodes
from tests.support import assert_same_bits, final_state, run_config, stock_pipeline

RECORDED = {
    "custom_imports.imports": ["cmtmae_mm", "tests.engine.recording"],
    "custom_hooks": [dict(type="RecordingHook")],
    "train_dataloader.batch_size": 2,
    "optim_wrapper.accumulative_counts": 2,
}
# Starts the tasks on this machine, with the variables that Slurm would set.
FAKE_SRUN = """#!/usr/bin/env bash
while [[ $1 == --* ]]; do [[ $1 == --ntasks=* ]] && tasks=${1#*=}; shift; done
export SLURM_NTASKS=$tasks SLURM_NODELIST=localhost
for ((i = 0; i < tasks; i++)); do SLURM_PROCID=$i SLURM_LOCALID=$i "$@" & pids+=($!); done
for pid in "${pids[@]}"; do wait "$pid" || exit 1; done
"""


def check_ranks(folder, steps=4):
    """Checks that the ranks stayed bit-equal while they trained, and returns each step's state."""
    states, reductions = torch.load(folder / "rank0.pt")
    others, _ = torch.load(folder / "rank1.pt")
    assert len(states) == 1 + steps
    assert reductions == steps  # none while accumulating
    for state, other in zip(states, others, strict=True):
        assert_same_bits(state, other)
    unmoved = [name for name, value in states[0].items() if torch.equal(value, states[-1][name])]
    assert all("pos_embed" in name or name.startswith("teacher_centre.") for name in unmoved)
    return states


def test_both_stages_in_two_processes_with_accumulation(clip, photos, tmp_path, capfd):
    """Stage 1 runs as two nodes. One image is damaged, which only one rank meets at a time."""
    folder = shutil.copytree(photos, tmp_path / "photos")
    (folder / "cat" / "0.jpg").write_bytes(b"")
    for stage in (1, 2):
        options = RECORDED | ({"model.momentum_encoder.momentum": 0.75} if stage == 2 else {})
        run_config(clip, folder, tmp_path, stage, options).dump(tmp_path / f"stage{stage}.py")
    assert launch_on_two_nodes(tmp_path / "stage1.py") == [0, 0]
    check_ranks(tmp_path / "stage1")

    capfd.readouterr()
    launch("dist_train.sh", tmp_path / "stage2.py", 2)
    out = capfd.readouterr().out
    assert "Batch 2 x 2 processes x 2 accumulated = 8" in out
    assert out.count("0.jpg is empty") == 1
    states = check_ranks(tmp_path / "stage2")
    for before, after in pairwise(states):
        for name in (name for name in after if name.startswith("backbone.")):
            average = name.replace("backbone", "momentum_encoder.encoder")
            assert_close(
                after[average], 0.75 * before[average] + 0.25 * after[name], rtol=1e-6, atol=1e-8
            )


def test_the_slurm_launcher_where_one_rank_has_little_memory(clip, photos, tmp_path):
    for name, script in {"srun": FAKE_SRUN, "scontrol": "#!/bin/sh\necho 127.0.0.1"}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    hooks = {"custom_hooks": [dict(type="RecordingHook"), dict(type="SmallCardHook")]}
    run_config(clip, photos, tmp_path, 1, RECORDED | hooks).dump(tmp_path / "stage1.py")
    path = f"{tmp_path}:{os.environ['PATH']}"
    launch("slurm_train.sh", "partition", "job", tmp_path / "stage1.py", PATH=path, GPUS="2")
    check_ranks(tmp_path / "stage1")
    assert (tmp_path / "stage1/micro_batch.txt").read_text() == "1\n"


def test_a_killed_worker_is_restarted_and_ends_with_the_same_weights(clip, photos, tmp_path, capfd):
    """With a stock data set, sampler and rolling store."""
    dataset = dict(type="CustomDataset", data_root=str(photos), pipeline=stock_pipeline())
    options = {
        "custom_imports.imports": ["cmtmae_mm", "tests.engine.recording"],
        "train_dataloader": dict(
            batch_size=2, dataset=dataset, sampler=dict(type="DefaultSampler"), drop_last=True
        ),
        "default_hooks.checkpoint.steps": 3,
        "train_cfg.store": dict(times_seen=2, steps=2),
    }
    for name, hooks in (("whole", []), ("killed", [dict(type="KillOnceHook")])):
        config = run_config(clip, photos, tmp_path / name, 1, options | {"custom_hooks": hooks})
        config.dump(tmp_path / f"{name}.py")
    launch("dist_train.sh", tmp_path / "whole.py", 2)
    assert launch_on_two_nodes(tmp_path / "killed.py", MAX_RESTARTS="1") == [0, 0]
    assert "resumed epoch: 0, iter: 3" in capfd.readouterr().out
    assert_same_bits(final_state(tmp_path / "killed"), final_state(tmp_path / "whole"))


def test_a_work_folder_that_the_nodes_do_not_share_is_refused(clip, photos, tmp_path, capfd):
    run_config(clip, photos, tmp_path).dump(tmp_path / "stage1.py")
    folders = [tmp_path / "a", tmp_path / "b"]
    for folder in folders:
        folder.mkdir()
    codes = launch_on_two_nodes(tmp_path / "stage1.py", "--work-dir", "run", folders=folders)
    assert all(codes)
    assert capfd.readouterr().err.count("Error: Rank 1 does not see rank 0's work folder") == 2
    assert not list(tmp_path.rglob("*.pth"))
