import json
import shutil
import zlib
from pathlib import Path

import pytest

from cmtmae_mm.finetuning.labelled import TrainValLabels

RELEASED = Path(__file__).with_name("released")


@pytest.fixture(autouse=True)
def without_charts(monkeypatch):
    """The report's charts take half of a tiny run's time."""
    monkeypatch.setattr("cmtmae_mm.viz.report.draw_charts", lambda *arguments: [])


@pytest.fixture
def copy_of_release(tmp_path, monkeypatch):
    """Copies a version's files to `tmp_path`, as if its unfinished runs had been written there."""

    def copy(version):
        shutil.copytree(RELEASED / version, tmp_path, dirs_exist_ok=True)
        for file in tmp_path.glob("half_*/**/*"):
            if file.suffix in (".py", ".json") or file.name == "last_checkpoint":
                file.write_text(file.read_text().replace(f"/tmp/{version}", str(tmp_path)))

        def moved_back(samples):
            moved = json.loads(json.dumps(samples).replace(str(tmp_path), f"/tmp/{version}"))
            for sample in moved:
                if "seg_map_path" in sample:  # its name begins with the photo's path's checksum
                    checksum = zlib.crc32(sample["img_path"].encode())
                    sample["seg_map_path"] = (
                        f"{checksum:08x}{Path(sample['seg_map_path']).name[8:]}"
                    )
            return moved

        # The labels' fingerprint covers the photos' whole paths, so it is taken of the first ones.
        def fingerprint(labels, real=TrainValLabels.fingerprint):
            return real(labels._replace(train=moved_back(labels.train), val=moved_back(labels.val)))

        monkeypatch.setattr(TrainValLabels, "fingerprint", fingerprint)
        return tmp_path

    return copy
