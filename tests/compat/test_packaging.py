"""What gets installed, and what is said when installs clash."""

import shutil
import sys
import zipfile

import pytest

from cmtmae_mm.compat import installs
from tests.support import ROOT, run


def test_the_wheel_holds_every_config_and_module(tmp_path):
    for name in ("cmtmae_mm", "configs"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    expected = set()
    for folder, installed_as in (("cmtmae_mm", "cmtmae_mm"), ("configs", "cmtmae_mm/configs")):
        for path in (tmp_path / folder).rglob("*.*"):
            expected.add(f"{installed_as}/{path.relative_to(tmp_path / folder)}")
    build = "from setuptools.build_meta import build_wheel; build_wheel('.')"
    run(sys.executable, "-c", build, cwd=tmp_path)
    assert expected <= set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())


def test_clashing_installs_are_named_even_when_the_import_fails(tmp_path, monkeypatch):
    for name in ("mmcv", "onedl_mmcv"):
        (tmp_path / f"{name}-2.1.0.dist-info").mkdir()
        (tmp_path / f"{name}-2.1.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 2.1.0")
    monkeypatch.syspath_prepend(tmp_path)
    with (
        pytest.raises(ImportError, match=r"pip uninstall mmcv .*onedl-mmcv"),
        installs.explain_import_failure(),
    ):
        raise AssertionError("MMCV is incompatible")
