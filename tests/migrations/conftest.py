import shutil
from pathlib import Path

import pytest

RELEASED = Path(__file__).with_name("released")


@pytest.fixture(autouse=True)
def without_charts(monkeypatch):
    """The report's charts take half of a tiny run's time."""
    monkeypatch.setattr("cmtmae_mm.viz.report.draw_charts", lambda *arguments: [])


@pytest.fixture
def copy_of_release(tmp_path):
    """Copies a version's files to `tmp_path`, as if its unfinished runs had been written there."""

    def copy(version):
        shutil.copytree(RELEASED / version, tmp_path, dirs_exist_ok=True)
        for file in tmp_path.glob("half_*/**/*"):
            if file.suffix in (".py", ".json"):
                file.write_text(file.read_text().replace(f"/tmp/{version}", str(tmp_path)))
        return tmp_path

    return copy
