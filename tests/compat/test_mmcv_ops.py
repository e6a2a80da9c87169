"""The stand-in for mmcv's compiled operators gives their values."""

import importlib

import pytest
import torch
import torchvision
from torch.testing import assert_close

from cmtmae_mm import UserError
from cmtmae_mm.compat.mmcv_ops import TorchvisionOps
from tests.support import run_python

compiled = not isinstance(importlib.import_module("mmcv._ext"), TorchvisionOps)
ops = importlib.import_module("mmcv.ops")
on_gpu = pytest.param("cuda", marks=pytest.mark.gpu(only="real"))
devices = pytest.mark.parametrize("device", ["cpu", on_gpu])
needs_compiled = pytest.mark.skipif(not compiled, reason="needs mmcv's compiled operators")


def boxes(count, device="cpu"):
    corners = torch.rand(count, 2) * 60 - 5  # some reach outside
    return torch.cat([corners, corners + torch.rand(count, 2) * 30], dim=1).to(device)


def serve_from_torchvision(monkeypatch):
    for module in ("nms", "roi_align", "focal_loss", "multi_scale_deform_attn"):
        monkeypatch.setattr(
            importlib.import_module(f"mmcv.ops.{module}"), "ext_module", TorchvisionOps("stand_in")
        )


def output_and_gradient(operator, x, *arguments):
    output = operator(x, *arguments)
    return output, torch.autograd.grad(output.square().sum(), x)[0]


def roi_inputs(device="cpu"):
    rois = torch.cat([torch.randint(2, (30, 1), device=device), boxes(30, device)], dim=1)
    return torch.randn(2, 3, 16, 20, device=device, requires_grad=True), rois


@needs_compiled
@devices
def test_nms_agrees_with_compiled_mmcv(monkeypatch, device):
    arguments = boxes(500, device), torch.rand(500, device=device), 0.4
    expected = ops.nms(*arguments, score_threshold=0.1)
    serve_from_torchvision(monkeypatch)
    assert_close(ops.nms(*arguments, score_threshold=0.1), expected)


@needs_compiled
@devices
@pytest.mark.parametrize(("ratio", "aligned"), [(0, True), (2, True), (0, False)])
def test_roi_align_agrees_with_compiled_mmcv(monkeypatch, device, ratio, aligned):
    arguments = *roi_inputs(device), (7, 5), 0.25, ratio, "avg", aligned
    expected = output_and_gradient(ops.roi_align, *arguments)
    serve_from_torchvision(monkeypatch)
    assert_close(output_and_gradient(ops.roi_align, *arguments), expected, atol=1e-4, rtol=1e-4)


def test_mmcvs_wrappers_give_torchvisions_values(monkeypatch):
    serve_from_torchvision(monkeypatch)
    arguments = *roi_inputs(), (7, 5), 0.25, 0
    expected = output_and_gradient(torchvision.ops.roi_align, *arguments, True)
    assert_close(output_and_gradient(ops.roi_align, *arguments), expected)
    overlapping = torch.tensor([[0.0, 0, 10, 10], [1, 0, 11, 10], [20, 20, 30, 30]])
    assert ops.nms(overlapping, torch.tensor([0.5, 0.9, 0.7]), 0.5)[1].tolist() == [1, 2]


def test_everything_else_asks_for_full_mmcv(monkeypatch):
    serve_from_torchvision(monkeypatch)
    for call in (
        lambda: ops.soft_nms(boxes(3), torch.rand(3)),
        lambda: ops.nms(boxes(3), torch.rand(3), 0.5, offset=1),
        lambda: ops.roi_align(*roi_inputs(), 7, 1.0, 0, "max"),
    ):
        with pytest.raises(UserError, match="needs full mmcv"):
            call()


def test_the_plugin_imports_without_the_optional_packages_and_leaves_mmcv_alone():
    code = """
import gc, importlib.util, os, sys
gc.disable()
sys.modules.update(mmdet=None, mmseg=None, transformers=None)
import cmtmae_mm
print(importlib.util.find_spec("mmcv._ext") is not None, flush=True)
os._exit(0)  # taking the libraries down again is slow
"""
    assert run_python(code).split() == [str(compiled)]


def test_focal_loss_and_its_gradient_equal_the_equation(monkeypatch):
    serve_from_torchvision(monkeypatch)
    logits, labels = torch.randn(6, 3, requires_grad=True), torch.tensor([0, 1, 2, 3, 3, 1])

    def equation(x):
        p = x.double().sigmoid()
        if_class = -0.3 * (1 - p) ** 1.5 * p.log()
        if_other = -0.7 * p**1.5 * (1 - p).log()
        return torch.where(labels[:, None] == torch.arange(3), if_class, if_other).float()

    served = output_and_gradient(ops.sigmoid_focal_loss, logits, labels, 1.5, 0.3, None, "none")
    assert_close(served, output_and_gradient(equation, logits))


def test_deformable_attention_equals_mmcvs_version_for_cpus(monkeypatch):
    serve_from_torchvision(monkeypatch)
    module = importlib.import_module("mmcv.ops.multi_scale_deform_attn")
    shapes = (2, 16, 2, 4), (2, 5, 2, 2, 3, 2), (2, 5, 2, 2, 3)
    inputs = [torch.rand(shape, requires_grad=True) for shape in shapes]
    value, places, weights = inputs
    sizes, starts = torch.tensor([[3, 4], [2, 2]]), torch.tensor([0, 12])
    served = module.MultiScaleDeformableAttnFunction.apply(value, sizes, starts, places, weights, 2)
    expected = module.multi_scale_deformable_attn_pytorch(value, sizes, places, weights)
    assert_close(served, expected)
    assert_close(
        torch.autograd.grad(served.square().sum(), inputs),
        torch.autograd.grad(expected.square().sum(), inputs),
    )
