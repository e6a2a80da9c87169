"""For each task: how its answers are written, scored and drawn, all by the stock tools."""

from cmtmae_mm.downstream.tasks.base import Task
from cmtmae_mm.downstream.tasks.classify import Classify
from cmtmae_mm.downstream.tasks.detect import Detect
from cmtmae_mm.downstream.tasks.segment import Segment

TASKS: dict[str, type[Task]] = {"classify": Classify, "segment": Segment, "detect": Detect}
