"""tools/study.py and its parts."""

import json
import shutil

import pytest
import study
import torch
from ablation.claims import Claim, difference, paired_difference
from ablation.configs import stages_of
from ablation.folder import Study, hold_out
from ablation.readings import MaskerWithoutOutliers
from ablation.runs import training_minutes
from ablation.scores import few_shot_hits, finetuned_guesses
from ablation.summary import arms_table, claims_table, plot
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats

from cmtmae_mm import UserError, load_encoder
from cmtmae_mm.cli import main
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.evaluation.probes import LabelledFeatures
from cmtmae_mm.pretraining.plan import plan
from cmtmae_mm.weights.checkpoints import Record, read_checkpoint
from cmtmae_mm.weights.encoder_file import read_encoder
from tests.forks import Forked
from tests.support import ARCH, DECODER, assert_same_bits, copy_state, final_state
from tests.weights import public_models as public


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Gives the planned arms a tiny model, and leaves out most draws and the plot."""

    def tiny_plan(*arguments):
        planned = plan(*arguments)
        for config in planned.stages:
            config.model.backbone.arch = ARCH
            config.model.neck.update(DECODER)
        return planned

    monkeypatch.setattr("ablation.configs.plan", tiny_plan)
    monkeypatch.setattr("ablation.scores.DRAWS", 3)
    monkeypatch.setattr("ablation.summary.plot", lambda results, path: None)


@pytest.fixture
def arguments(clip, photos, tmp_path):
    """Returns the arguments of a short study, with some more."""
    places = ["--train", photos, "--teacher", clip, "--work-dir", tmp_path / "study"]
    sizes = ["--epochs", 2, "--batch-size", 8, "--seeds", 1, "--image-size", 32]
    return lambda *more: [str(argument) for argument in (*places, *sizes, *more)]


@pytest.fixture
def run(arguments, capfd):
    """Runs that study, and returns its output."""

    def call(*more):
        study.run_study(study.parse_arguments(arguments(*more)))
        return capfd.readouterr().out

    return call


def runs_in(folder):
    """Returns the record of each stage that was trained, by its path in the folder."""
    stages = {checkpoint.parent for checkpoint in folder.rglob("*.pth")}
    return {str(stage.relative_to(folder)): read_checkpoint(stage).record for stage in stages}


def test_arms_take_equal_steps_share_their_work_and_resume(run, photos, tmp_path):
    assert run("--val", photos, "--arms", "untrained", "both").count("Storing the teacher") == 1
    out = run("--val", photos, "--arms", "both", "pixel-mae", "alpha-1")
    assert "both, seed 0" not in out
    assert "Storing the teacher" not in out
    runs = runs_in(tmp_path / "study")
    assert {name: record.steps for name, record in runs.items()} == {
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
    run, davis, photos, tmp_path, capfd, monkeypatch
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
    assert main(["davis", str(encoder), str(davis), "-o", str(tmp_path / "out"), "--json"]) == 0
    expected = json.loads(capfd.readouterr().out)
    assert f"| {100 * expected['J&F']:.1f} ± " in run(*arms)
    moved = shutil.move(davis, tmp_path / "moved")
    assert "seed 0" not in run(*arms, "--davis", moved)
    for path in moved.rglob("00004.*"):
        path.unlink()
    with pytest.raises(UserError, match=r"--davis was 5 files.* is now 4 files"):
        run(*arms, "--davis", moved)


def test_two_copies_do_each_run_once_and_as_one_copy_would(arguments, photos, tmp_path, capfd):
    command = arguments("--val", photos, "--arms", "both", "targets-only")
    copies = [Forked(lambda: study.main(command)) for _ in range(2)]
    assert [copy.result() for copy in copies] == [0, 0]
    out = capfd.readouterr().out
    for line in ("both, seed 0", "targets-only, seed 0", "Storing the teacher"):
        assert out.count(line) == 1
    shared = shutil.move(tmp_path / "study", tmp_path / "shared")
    assert Forked(lambda: study.main(command)).result() == 0
    for name in ("both/seed0/stage2", "targets-only/seed0/stage2"):
        assert_same_bits(final_state(shared / name), final_state(tmp_path / "study" / name))


def test_tuning_arms_keep_the_steps_and_rate_of_the_one_they_vary(run, tmp_path):
    with pytest.raises(UserError, match="no_such_model"):  # a slip leaves nothing to resume
        run("--tune", 3, "--arms", "visible-loss", "--teacher", "no_such_model")
    run("--tune", 8, "--epochs", 4, "--arms", "visible-loss", "visible-loss-4-masks")
    runs = runs_in(tmp_path / "study")
    one, four = runs["visible-loss/seed0/stage2"], runs["visible-loss-4-masks/seed0/stage2"]
    assert one.settings["image_list"].startswith("8 files")
    assert four.settings["images_per_step"] == 2
    assert [(row["step"], row["lr"]) for row in one.history] == [
        (row["step"], row["lr"]) for row in four.history
    ]


def test_an_arm_that_was_stored_as_fast_goes_on_under_its_name(run, photos, tmp_path):
    arms = ["--val", photos, "--arms", "visible-loss"]
    run(*arms)
    folder = tmp_path / "study/visible-loss"
    finished = final_state(folder / "seed0/stage2")
    shutil.rmtree(folder / "seed0/stage2")
    (folder / "seed0/scores.json").unlink()
    folder.rename(tmp_path / "study/fast")
    out = run(*arms)
    assert "Stage 1" not in out
    assert "| visible-loss | 1 |" in out
    assert_same_bits(final_state(folder / "seed0/stage2"), finished)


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
    record = Record(encoder=None, history=history, settings={"images_per_step": 60})
    assert training_minutes(record) == pytest.approx(3 + 6)


def scored(**arms):
    """Returns results in which each seed of an arm has that value for both scores."""
    return {
        name.replace("_", "-"): [dict(knn=value, linear=value) for value in values]
        for name, values in arms.items()
    }


def ends_of(gain):
    return gain.points - gain.margin, gain.points + gain.margin


seeds = st.lists(st.integers(0, 100), min_size=2, max_size=5, unique=True)


@given(seeds, seeds)
def test_between_two_arms_the_interval_is_students(first, second):
    results = scored(visible_loss=first, both=second)
    gain = difference(results, Claim("", "visible-loss", "both"), "knn")
    expected = stats.ttest_ind(first, second).confidence_interval()
    assert ends_of(gain) == pytest.approx(tuple(expected), abs=1e-9)


def test_the_tables_give_spreads_and_verdicts():
    results = scored(
        untrained=[0, 90],
        pixel_mae=[39, 40, 41],
        both=[59, 60, 61],
        alpha_0=[60],
        alpha_1=[0, 50, 100],  # shares a stage 1, so it stays out of the pooled variance
        visible_loss=[49, 50, 51],
    )
    assert "| both | 3 | 60.0 ± 1.0 | 60.0 ± 1.0 | 79.8 | 57.6 |" in arms_table(results, {})
    # t is 2.447 at 6 degrees of freedom, and the pooled deviation is 1.
    assert [row.split(" | ")[2] for row in claims_table(results, {}).splitlines()[2:]] == [
        "+20.0 ± 2.0, holds",
        "+0.0 ± 2.8, within noise",
        "+10.0 ± 2.0, holds",
        "-10.0 ± 2.0, fails",
    ]
    assert "+5.0, one seed" in claims_table(scored(both=[60], visible_loss=[65]), {})


def test_the_plot_takes_arms_with_and_without_a_time(tmp_path):
    results = {name: [dict(knn=50, linear=60, minutes=2)] for name in ("both", "visible-loss")}
    plot(results | scored(untrained=[10]), tmp_path / "plot.png")
    assert Image.open(tmp_path / "plot.png").size == (1100, 462)


def test_the_visible_loss_arm_differs_from_the_papers_in_its_loss_alone(photos, tmp_path):
    options = Study(train=photos, work_dir=tmp_path, epochs=8, batch_size=8)
    paper = stages_of("both", 0, options, photos)[0]
    visible = stages_of("visible-loss", 0, options, photos)[0]
    for key in ("train_cfg", "train_dataloader", "optim_wrapper", "auto_scale_lr"):
        assert paper[key] == visible[key]
    assert (visible.model.head.visible_weight, visible.model.masker.predicted) == (1, 1 / 3)


def test_the_arms_that_continue_mae_start_from_it_and_share_stage_1(run, photos, tmp_path):
    start = public.save_transformers(tmp_path / "mae", "vit_mae")
    options = "--val", photos, "--from-mae", "--init", start, "--images", 8
    out = run(*options)
    runs = runs_in(tmp_path / "study")
    assert len(runs) == 6  # three first stages and three second ones
    assert {record.settings["image_list"][:7] for record in runs.values()} == {"8 files"}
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
    samples = {"a": {"knn": first}, "b": {"knn": second}}
    gain = paired_difference(samples, Claim("", "a", "b"), "knn")
    expected = stats.ttest_rel(first, second).confidence_interval()
    assert ends_of(gain) == pytest.approx(tuple(expected))


def test_each_draw_of_the_few_shot_probe_has_five_labels_a_class(monkeypatch):
    draws = []

    def guess_the_second_image_right_in_odd_draws(few, val):
        draws.append(few)
        return torch.tensor([0, len(draws) % 2])

    monkeypatch.setattr("ablation.scores.linear_guesses", guess_the_second_image_right_in_odd_draws)
    train = LabelledFeatures(torch.arange(40.0)[:, None], torch.arange(40) % 2)
    val = LabelledFeatures(torch.zeros(2, 1), torch.tensor([0, 1]))
    assert few_shot_hits(train, val).tolist() == pytest.approx([1, 2 / 3])
    for few in draws:
        assert few.labels.bincount().tolist() == [5, 5]
        assert len(few.features.unique()) == 10
        assert torch.equal(few.features[:, 0].long() % 2, few.labels)
    assert not torch.equal(draws[0].features, draws[1].features)


def test_a_folder_that_a_release_began_keeps_its_targets(run, photos, tmp_path):
    run("--val", photos, "--arms", "both")
    file = tmp_path / "study/settings.json"
    settings = json.loads(file.read_text())
    del settings["targets"]
    file.write_text(json.dumps(settings))
    run("--val", photos, "--arms", "targets-only")
    runs = runs_in(tmp_path / "study")
    new, old = runs["both/seed0/stage2"].model, runs["targets-only/seed0/stage2"].model
    assert (new["centre_teacher"], new["suit_mini"]) == (True, True)
    assert (old["centre_teacher"], old["suit_mini"]) == (False, False)


def test_an_outlier_of_the_map_gets_the_median():
    attention = torch.tensor([[[1.0, 2, 3, 4, 90]]])
    shares = MaskerWithoutOutliers(grid=(1, 5)).to_map(attention)
    assert shares[0].tolist() == pytest.approx([1 / 13, 2 / 13, 3 / 13, 4 / 13, 3 / 13])


def test_an_arm_may_start_from_and_be_taught_by_other_arms(run, photos, tmp_path):
    run("--val", photos, "--arms", "weak-teacher", "--epochs", 1)
    folder = tmp_path / "study"
    runs = runs_in(folder)
    taught = runs["weak-teacher/seed0/stage1"]
    assert taught.teacher["name"] == str(folder / "pixel-mae/seed0/stage1")
    assert taught.model["backbone"]["init_cfg"]["checkpoint"] == str(folder / "long/seed0/stage2")
    assert runs["long/seed0/stage2"].steps == 4 * taught.steps


def test_fine_tuning_learns_brightness_and_leaves_the_encoder_alone(run, photos, tmp_path):
    assert "Fine-tuned" in run("--val", photos, "--arms", "untrained", "--finetune")
    encoder = load_encoder(tmp_path / "study/untrained/seed0/stage1", 16)
    before = copy_state(encoder)
    labels = torch.arange(256) % 2
    pixels = 100 * torch.rand(256, 3, 16, 16) + 150 * labels.view(-1, 1, 1, 1)
    train, val = (
        LabelledFeatures(pixels[:224], labels[:224]),
        LabelledFeatures(pixels[224:], labels[224:]),
    )
    assert torch.equal(finetuned_guesses(encoder, train, val, seed=0), val.labels)
    assert_same_bits(encoder.state_dict(), before)
