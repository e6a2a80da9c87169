import sys

from cmtmae_mm.auto.finetuning.recipes import RECIPES as TASKS
from cmtmae_mm.auto.sizes import RECIPES, SIZES
from cmtmae_mm.cli.arguments import CHOICES
from cmtmae_mm.evaluation.features import POOLS
from cmtmae_mm.weights.exports import FORMATS
from cmtmae_mm.weights.spec import FITS
from tests.support import ROOT, run

ANSWER = """
import sys, cmtmae_start
for sys.argv[1:] in (["--help"], ["pretrain", "photos", "--work-dir", "run", "--epocs", "3"]):
    try:
        cmtmae_start.main()
    except SystemExit as stop:
        print("exit", stop.code, "torch" in sys.modules)
"""


def test_help_and_a_mistake_are_answered_without_torch():
    out = run(sys.executable, "-c", ANSWER, cwd=ROOT)
    assert "davis-score" in out
    assert out.splitlines()[-2:] == ["exit 0 False", "exit 2 False"]


def test_the_parser_offers_what_the_package_has():
    own = dict(model=SIZES, recipe=RECIPES, task=TASKS, fit=FITS, pool=POOLS, to=FORMATS)
    assert {name: set(CHOICES[name]) for name in own} == {k: set(v) for k, v in own.items()}
