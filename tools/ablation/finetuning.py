"""A short fine-tuning of a whole encoder on photos in memory, the same for every arm."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cmtmae_mm.evaluation.probes import Labelled
from cmtmae_mm.models.encoder import Encoder

EPOCHS, BATCH, LEARNING_RATE = 4, 32, 3e-4


class Classifier(nn.Module):
    """A linear head on the standardised mean of the patch tokens, as the linear probe has."""

    def __init__(self, encoder: Encoder, classes: int) -> None:
        super().__init__()
        self.encoder, width = copy.deepcopy(encoder), encoder.spec.width
        self.head = nn.Sequential(nn.BatchNorm1d(width, affine=False), nn.Linear(width, classes))

    def forward(self, photos: Tensor) -> Tensor:
        normalise = self.encoder.normalise
        tokens = self.encoder(normalise(photos.to(normalise.mean.device)))
        return self.head(tokens[:, self.encoder.spec.variant.prefix_tokens :].mean(1))


def finetuned_guesses(encoder: Encoder, train: Labelled, val: Labelled, seed: int) -> Tensor:
    """The class of each of `val`'s photos, after the last step on `train`'s."""
    torch.manual_seed(seed)
    (photos, labels), device = train, encoder.normalise.mean.device
    model = Classifier(encoder, int(labels.max()) + 1).to(device).train()
    groups = [{"params": model.encoder.parameters()}, {"params": model.head.parameters()}]
    optimiser = torch.optim.AdamW(groups, weight_decay=0.05)
    steps_an_epoch = math.ceil(len(labels) / BATCH)
    peaks = [LEARNING_RATE, 10 * LEARNING_RATE]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, peaks, EPOCHS * steps_an_epoch)
    for _ in range(EPOCHS):
        for chosen in torch.randperm(len(labels)).tensor_split(steps_an_epoch):
            is_mirrored = torch.rand(len(chosen), 1, 1, 1) < 0.5
            batch = torch.where(is_mirrored, photos[chosen].flip(-1), photos[chosen])
            F.cross_entropy(model(batch), labels[chosen].to(device)).backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
    with torch.no_grad():
        return torch.cat([model.eval()(part).argmax(1).cpu() for part in val[0].split(BATCH)])
