"""Gives each test that is marked `gpu` the real card, or else a process with the simulated one."""

import inspect
import sys
from functools import partial

import pytest
import torch

from tests.forks import Forked
from tests.simulated import driver


def pytest_runtest_setup(item):
    markers = list(item.iter_markers("gpu"))
    if not markers:
        return
    only = next((marker.kwargs["only"] for marker in markers if marker.kwargs), None)
    if torch.cuda.is_available():
        if only == "simulated":
            pytest.skip("needs the simulated card; set CUDA_VISIBLE_DEVICES=-1")
    elif only == "real":
        pytest.skip("needs a real CUDA device")
    elif sys.platform != "linux" or not torch.version.cuda:
        pytest.skip("needs a CUDA device, or a CUDA build of torch on Linux to simulate one")
    else:
        driver.prepare()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """A test that takes `on_card` starts its own processes, and gives each a card with it."""
    if not pyfuncitem.get_closest_marker("gpu") or torch.cuda.is_available():
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    if "on_card" in names:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    Forked(partial(_on_card, pyfuncitem.obj, **arguments)).result()
    return True


@pytest.fixture
def on_card():
    return lambda function, *args: partial(_on_card, function, *args)


def _on_card(function, *args, **kwargs):
    driver.install()
    torch.manual_seed(0)
    return function(*args, **kwargs)
