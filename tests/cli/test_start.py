import re
import sys

import pytest

import cmtmae_mm
from cmtmae_mm.cli.arguments import parse
from cmtmae_mm.evaluation.features import POOLS
from cmtmae_mm.image_options import FITS
from cmtmae_mm.pretraining.recipes import RECIPES, SIZES
from cmtmae_mm.tasks import TASKS
from cmtmae_mm.weights.exports import FORMATS
from tests.support import ROOT, run

ANSWER = """
import sys, cmtmae_start
mistake = ["pretrain", "photos", "--work-dir", "run", "--epocs", "3"]
for sys.argv[1:] in (["--help"], ["--version"], mistake):
    try:
        cmtmae_start.main()
    except SystemExit as stop:
        print("exit", stop.code, "torch" in sys.modules)
"""


def test_help_the_version_and_a_mistake_are_answered_without_torch():
    out = run(sys.executable, "-c", ANSWER, cwd=ROOT)
    assert "davis-score" in out
    assert out.splitlines()[-4:] == [
        *("exit 0 False", f"cmtmae {cmtmae_mm.__version__}", "exit 0 False", "exit 2 False")
    ]


@pytest.mark.parametrize(
    ("command", "offered"),
    [
        ("pretrain", (SIZES, RECIPES, ("auto", "fp32", "bf16"))),
        ("embed", (POOLS, FITS)),
        ("export", (FORMATS,)),
    ],
)
def test_the_parser_offers_what_the_package_has(command, offered, capsys):
    with pytest.raises(SystemExit):
        parse([command, "--help"])
    assert {*re.findall(r"{(.*?)}", capsys.readouterr().out)} == {*map(",".join, offered)}


def test_the_help_names_each_task_and_another_is_refused(capsys, refused, tmp_path):
    with pytest.raises(SystemExit):
        parse(["finetune", "--help"])
    line = re.search(r"^  TASK +(.*)", capsys.readouterr().out, re.MULTILINE)[1]
    assert re.split(", | or ", line) == list(TASKS)
    message = refused("finetune", "count", "encoder", "--train", "labels", "--work-dir", tmp_path)
    assert "choose one of classify, segment, detect" in message
