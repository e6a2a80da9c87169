"""A convolutional network of timm's as the teacher."""

import timm
import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor
from torchvision.transforms.functional import normalize

from cmtmae_mm.models import Teacher, TeacherOutput


@MODELS.register_module()
class ConvNetTeacher(Teacher):
    """A ConvNet has no attention, so the strength of its features stands in for that."""

    def __init__(self, grid: tuple[int, int], name: str = "resnet18.a1_in1k") -> None:
        network = timm.create_model(name, pretrained=True, features_only=True, out_indices=[-2])
        (width,) = network.feature_info.channels()
        (stride,) = network.feature_info.reduction()
        super().__init__(name, network, width, img_size=(stride * grid[0], stride * grid[1]))
        self.mean = network.pretrained_cfg["mean"]
        self.std = network.pretrained_cfg["std"]

    def forward(self, images: Tensor) -> TeacherOutput:
        images = F.interpolate(images, self.img_size, mode="bicubic", antialias=True)
        (feature_map,) = self.tower(normalize(images, self.mean, self.std))
        patches = feature_map.flatten(2).mT  # (B, N, D)
        class_token = patches.mean(1, keepdim=True)
        attention = patches.float().norm(dim=-1)[:, None]  # (B, 1, N), as if from one head
        return TeacherOutput.of(attention, torch.cat([class_token, patches], dim=1))
