import json
import shutil
import subprocess
import sys
from argparse import Namespace

import pytest
import study
import torch
from ablation.claims import Claim, difference, paired_difference
from ablation.configs import stages_of
from ablation.finetuning import finetuned_guesses
from ablation.readings import MaskerWithoutOutliers
from ablation.runs import training_minutes
from ablation.scores import few_shot_hits
from ablation.split import hold_out
from ablation.summary import arms_table, claims_table
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats

from cmtmae_mm import UserError, load_encoder
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.evaluation.probes import Labelled
from cmtmae_mm.weights.checkpoints import Record, read_checkpoint
from cmtmae_mm.weights.encoder_file import read_encoder
from tests.support import ROOT, assert_same_bits, final_state
from tests.weights import public_models as public


@pytest.fixture(autouse=True)
def few_draws(monkeypatch):
    monkeypatch.setattr("ablation.scores.DRAWS", 3)


@pytest.fixture
def options(clip, photos, tmp_path):
    places = ["--train", photos, "--teacher", clip, "--work-dir", tmp_path / "study"]
    return [*places, "--epochs", 2, "--batch-size", 8, "--seeds", 1]


@pytest.fixture
def run(options, monkeypatch, capsys):
    def call(*more):
        monkeypatch.setattr("sys.argv", ["study.py", *map(str, [*options, *more])])
        study.run_study(study.parse_arguments())
        return capsys.readouterr().out

    return call


def runs_in(folder):
    found = folder.rglob("*.pth")
    return {str(path.parent.relative_to(folder)): read_checkpoint(path).record for path in found}


def test_arms_take_equal_steps_share_their_work_and_resume(run, photos, tmp_path):
    assert run("--val", photos, "--arms", "untrained", "both").count("Storing the teacher") == 1
    out = run("--val", photos, "--arms", "both", "pixel-mae", "alpha-1")
    assert "both, seed 0" not in out
    assert "Storing the teacher" not in out
    runs = runs_in(tmp_path / "study")
    assert {name: each.steps for name, each in runs.items()} == {
        "both/seed0/stage1": 2,
        "both/seed0/stage2": 2,
        "alpha-1/seed0/stage2": 2,
        "pixel-mae/seed0/stage1": 4,
    }
    assert "loss_teacher" not in runs["alpha-1/seed0/stage2"].history[-1]
    assert len(json.loads((tmp_path / "study/results.json").read_text())["arms"]) == 4
    with pytest.raises(UserError, match="--epochs was 2"):
        run("--val", photos, "--epochs", 4)


def test_davis_can_come_later_but_its_scores_are_never_mixed(
    run, davis, photos, tmp_path, cmtmae, monkeypatch
):
    monkeypatch.setattr("cmtmae_mm.evaluation.davis.propagation.SHORT_SIDE", 96)
    monkeypatch.setattr("ablation.runs.DAVIS_PATCH", 1)  # as `cmtmae davis` does it
    arms = ["--val", photos, "--arms", "untrained"]
    with pytest.raises(UserError, match="ImageSets"):
        run(*arms, "--davis", photos)
    assert not (tmp_path / "study/untrained").exists()
    run(*arms)
    run(*arms, "--davis", davis)
    encoder = tmp_path / "study/untrained/seed0/stage1"
    expected = json.loads(cmtmae("davis", encoder, davis, "-o", tmp_path / "out", "--json"))
    assert f"| {100 * expected['J&F']:.1f} ± " in run(*arms)
    moved = shutil.move(davis, tmp_path / "moved")
    assert "seed 0" not in run(*arms, "--davis", moved)
    for path in moved.rglob("00004.*"):
        path.unlink()
    with pytest.raises(UserError, match=r"--davis was 5 files.* is now 4 files"):
        run(*arms, "--davis", moved)


def test_two_copies_do_each_run_once_and_as_one_copy_would(options, run, photos, tmp_path):
    arms = ["--val", photos, "--arms", "both", "targets-only"]
    command = list(map(str, [sys.executable, ROOT / "tools/study.py", *options, *arms]))
    copies = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    out = "".join(copy.communicate(timeout=300)[0] for copy in copies)
    assert [copy.returncode for copy in copies] == [0, 0]
    for line in ("both, seed 0", "targets-only, seed 0", "Storing the teacher"):
        assert out.count(line) == 1
    shared = shutil.move(tmp_path / "study", tmp_path / "shared")
    run(*arms)
    for name in ("both/seed0/stage2", "targets-only/seed0/stage2"):
        assert_same_bits(final_state(shared / name), final_state(tmp_path / "study" / name))


def test_tuning_arms_keep_the_steps_and_rate_of_the_one_they_vary(run, tmp_path):
    with pytest.raises(UserError, match="no_such_model"):  # a slip leaves nothing to resume
        run("--tune", 3, "--arms", "fast", "--teacher", "no_such_model")
    run("--tune", 8, "--epochs", 4, "--arms", "fast", "visible-loss-4-masks")
    runs = runs_in(tmp_path / "study")
    one, four = runs["fast/seed0/stage2"], runs["fast-4-masks/seed0/stage2"]
    assert one.settings["image_list"].startswith("8 files")
    assert four.settings["images_per_step"] == 2
    assert [(row["step"], row["lr"]) for row in one.history] == [
        (row["step"], row["lr"]) for row in four.history
    ]


def test_tuning_never_trains_on_what_it_scores(photos, tmp_path):
    pretrain, train, val = (set(find_images(folder)) for folder in hold_out(photos, 3, tmp_path))
    assert (len(pretrain), len(train), len(val)) == (3, 8, 8)
    assert pretrain < train
    assert train | val == set(find_images(photos))
    with pytest.raises(UserError, match="allows 1 to 8"):
        hold_out(photos, 9, tmp_path)


def test_a_pause_does_not_count_as_training_time():
    speeds = {1: [100, 2, 100], 2: [50, 50, 1]}
    history = [
        dict(stage=stage, step=100 * (index + 1), images_per_second=speed)
        for stage in speeds
        for index, speed in enumerate(speeds[stage])
    ]
    run = Record(2, None, history=history, settings={"images_per_step": 60})
    assert training_minutes(run) == pytest.approx(3 + 6)


def scored(**arms):
    return {
        name.replace("_", "-"): [dict(knn=x, linear=x) for x in xs] for name, xs in arms.items()
    }


seeds = st.lists(st.integers(0, 100), min_size=2, max_size=5, unique=True)


@given(seeds, seeds)
def test_between_two_arms_the_interval_is_students(first, second):
    found = difference(scored(fast=first, both=second), Claim("", "fast", "both"), "knn")
    expected = stats.ttest_ind(first, second).confidence_interval()
    ends = found.points - found.margin, found.points + found.margin
    assert ends == pytest.approx(tuple(expected), abs=1e-9)


def test_the_tables_give_spreads_and_verdicts():
    results = scored(
        untrained=[0, 90],
        pixel_mae=[39, 40, 41],
        both=[59, 60, 61],
        alpha_0=[60],
        alpha_1=[0, 50, 100],  # shares a stage 1, so it stays out of the pooled variance
        fast=[49, 50, 51],
    )
    assert "| both | 3 | 60.0 ± 1.0 | 60.0 ± 1.0 | 79.8 | 57.6 |" in arms_table(results)
    # t is 2.447 at 6 degrees of freedom, and the pooled deviation is 1.
    assert [row.split(" | ")[2] for row in claims_table(results).splitlines()[2:]] == [
        "+20.0 ± 2.0, holds",
        "+0.0 ± 2.8, within noise",
        "+10.0 ± 2.0, holds",
        "-10.0 ± 2.0, fails",
    ]
    assert "+5.0, one seed" in claims_table(scored(both=[60], fast=[65]))


def test_the_fast_arm_differs_from_the_papers_in_its_loss_alone(photos, tmp_path):
    size = dict(model="mini", teacher=None, epochs=8, batch_size=8, crops=1, init=None, devices=1)
    study = Namespace(work_dir=tmp_path, from_mae=False, image_size=None, **size)
    study.has_old_targets = False
    both, fast = (stages_of(arm, 0, study, photos)[0] for arm in ("both", "fast"))
    for key in ("train_cfg", "train_dataloader", "optim_wrapper", "auto_scale_lr"):
        assert both[key] == fast[key]
    assert (fast.model.head.visible_weight, fast.model.masker.predicted) == (1, 1 / 3)


def test_the_arms_that_continue_mae_start_from_it_and_share_stage_1(run, photos, tmp_path):
    start = public.save_transformers(tmp_path / "mae", "vit_mae")
    options = "--val", photos, "--from-mae", "--init", start, "--image-size", 32, "--images", 8
    out = run(*options)
    runs = runs_in(tmp_path / "study")
    assert len(runs) == 6  # three first stages and three second ones
    assert {each.settings["image_list"][:7] for each in runs.values()} == {"8 files"}
    assert runs["from-mae-alpha-0/seed0/stage2"].model["alpha"] == 0
    assert runs["from-mae-random-mask/seed0/stage1"].model["masker"]["strategy"] == "random"
    download = read_encoder(tmp_path / "study/mae-download/seed0/stage1").state
    assert torch.equal(download["ln1.weight"], read_encoder(start).state["ln1.weight"])
    assert "| teacher | 1 |" in out
    assert "sampling error" in out
    with pytest.raises(UserError, match="takes no --from-mae"):
        run(*options, "--arms", "both")


@given(st.lists(st.tuples(st.integers(0, 100), st.integers(0, 100)), min_size=3, max_size=20))
def test_with_one_seed_the_interval_is_the_paired_tests(pairs):
    first, second = map(list, zip(*pairs, strict=True))
    assume(len({a - b for a, b in pairs}) > 1)
    found = paired_difference(
        {"a": {"knn": first}, "b": {"knn": second}}, Claim("", "a", "b"), "knn"
    )
    ends = found.points - found.margin, found.points + found.margin
    assert ends == pytest.approx(tuple(stats.ttest_rel(first, second).confidence_interval()))


def test_each_draw_of_the_few_shot_probe_has_five_labels_a_class(monkeypatch):
    train, drawn = Labelled(torch.arange(40.0)[:, None], torch.arange(40) % 2), []
    monkeypatch.setattr(
        "ablation.scores.linear_guesses",
        lambda few, val: drawn.append(few) or torch.tensor([0, len(drawn) % 2]),
    )
    hits = few_shot_hits(train, Labelled(torch.zeros(2, 1), torch.tensor([0, 1])))
    assert hits.tolist() == pytest.approx([1, 2 / 3])
    for few in drawn:
        assert (few.labels.bincount().tolist(), len(few.features.unique())) == ([5, 5], 10)
        assert torch.equal(few.features[:, 0].long() % 2, few.labels)
    assert not torch.equal(drawn[0].features, drawn[1].features)


def test_a_folder_that_a_release_began_keeps_its_targets(run, photos, tmp_path):
    run("--val", photos, "--arms", "both")
    file = tmp_path / "study/settings.json"
    file.write_text(
        json.dumps({k: v for k, v in json.loads(file.read_text()).items() if "--" in k})
    )
    run("--val", photos, "--arms", "targets-only")
    runs = runs_in(tmp_path / "study")
    new, old = (runs[f"{arm}/seed0/stage2"].model for arm in ("both", "targets-only"))
    assert (new["centre_teacher"], new["suit_mini"]) == (True, True)
    assert (old["centre_teacher"], old["suit_mini"]) == (False, False)


def test_an_outlier_of_the_map_gets_the_median():
    attention = torch.tensor([[[1.0, 2, 3, 4, 90]]])
    found = MaskerWithoutOutliers(grid=(1, 5)).to_map(attention)
    assert found[0].tolist() == pytest.approx([1 / 13, 2 / 13, 3 / 13, 4 / 13, 3 / 13])


def test_an_arm_may_start_from_and_be_taught_by_other_arms(run, photos, tmp_path):
    run("--val", photos, "--arms", "weak-teacher", "--epochs", 1)
    study, runs = tmp_path / "study", runs_in(tmp_path / "study")
    taught = runs["weak-teacher/seed0/stage1"]
    assert taught.teacher["name"] == str(study / "pixel-mae/seed0/stage1")
    assert taught.model["backbone"]["init_cfg"]["checkpoint"] == str(study / "long/seed0/stage2")
    assert runs["long/seed0/stage2"].steps == 4 * taught.steps


def test_fine_tuning_learns_brightness_and_leaves_the_encoder_alone(run, photos, tmp_path):
    assert "Fine-tuned" in run("--val", photos, "--arms", "untrained", "--finetune")
    encoder = load_encoder(tmp_path / "study/untrained/seed0/stage1", 16)
    before = {name: tensor.clone() for name, tensor in encoder.state_dict().items()}
    labels = torch.arange(256) % 2
    pixels = 100 * torch.rand(256, 3, 16, 16) + 150 * labels.view(-1, 1, 1, 1)
    train, val = Labelled(pixels[:224], labels[:224]), Labelled(pixels[224:], labels[224:])
    assert torch.equal(finetuned_guesses(encoder, train, val, seed=0), val.labels)
    assert_same_bits(encoder.state_dict(), before)
