import shutil
import subprocess
from itertools import pairwise

import torch
from torch.testing import assert_close

from tests.support import (
    ROOT,
    assert_same_bits,
    final_state,
    launcher_env,
    run,
    run_config,
    stock_pipeline,
)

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
    (states, reductions), (others, _) = (torch.load(folder / f"rank{rank}.pt") for rank in (0, 1))
    assert len(states) == 1 + steps
    assert reductions == steps  # none while accumulating
    for state, other in zip(states, others, strict=True):
        assert_same_bits(state, other)
    unmoved = [name for name, value in states[0].items() if torch.equal(value, states[-1][name])]
    assert all("pos_embed" in name or name.startswith("teacher_centre.") for name in unmoved)
    return states


def test_both_stages_in_two_processes_with_accumulation(clip, photos, tmp_path):
    """Stage 1 runs as two nodes. One image is damaged, which only one rank meets at a time."""
    folder = shutil.copytree(photos, tmp_path / "photos")
    (folder / "cat" / "0.jpg").write_bytes(b"")
    for stage in (1, 2):
        options = RECORDED | ({"model.momentum_encoder.momentum": 0.75} if stage == 2 else {})
        run_config(clip, folder, tmp_path, stage, options).dump(tmp_path / f"stage{stage}.py")
    env = launcher_env() | {"NNODES": "2"}
    command = [ROOT / "tools/dist_train.sh", tmp_path / "stage1.py", "1"]
    nodes = [subprocess.Popen(command, env=env | {"NODE_RANK": rank}) for rank in "01"]
    assert [node.wait(300) for node in nodes] == [0, 0]
    check_ranks(tmp_path / "stage1")

    out = run(ROOT / "tools/dist_train.sh", tmp_path / "stage2.py", 2)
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
    env = launcher_env()
    env |= {"PATH": f"{tmp_path}:{env['PATH']}", "GPUS": "2"}
    command = [ROOT / "tools/slurm_train.sh", "partition", "job", tmp_path / "stage1.py"]
    subprocess.run(command, env=env, check=True, timeout=300)
    check_ranks(tmp_path / "stage1")
    assert (tmp_path / "stage1/micro_batch.txt").read_text() == "1\n"


def two_nodes(config, *options, folders=(None, None), **variables):
    env = launcher_env() | {"NNODES": "2"} | variables
    nodes = [
        subprocess.Popen(
            [ROOT / "tools/dist_train.sh", config, "1", *options],
            env=env | {"NODE_RANK": str(rank)},
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank, folder in enumerate(folders)
    ]
    try:
        return [(node.communicate(timeout=150)[0], node.returncode) for node in nodes]
    finally:
        for node in nodes:
            node.terminate()


def test_a_killed_worker_is_restarted_and_ends_with_the_same_weights(clip, photos, tmp_path):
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
    run(ROOT / "tools/dist_train.sh", tmp_path / "whole.py", 2)
    (out, code), (other_out, other_code) = two_nodes(tmp_path / "killed.py", MAX_RESTARTS="1")
    assert (code, other_code) == (0, 0), out[-3000:] + other_out[-3000:]
    assert "resumed epoch: 0, iter: 3" in out
    assert_same_bits(final_state(tmp_path / "killed"), final_state(tmp_path / "whole"))


def test_a_work_folder_that_the_nodes_do_not_share_is_refused(clip, photos, tmp_path):
    run_config(clip, photos, tmp_path).dump(tmp_path / "stage1.py")
    for name in "ab":
        (tmp_path / name).mkdir()
    for out, code in two_nodes(
        tmp_path / "stage1.py", "--work-dir", "run", folders=[tmp_path / "a", tmp_path / "b"]
    ):
        assert code
        assert "Error: Rank 1 does not see rank 0's work folder" in out
    assert not list(tmp_path.rglob("*.pth"))
