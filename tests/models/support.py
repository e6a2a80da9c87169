"""What the tests of the models share."""

import open_clip
import torch
from torch.testing import assert_close


def random_batch(model, count=3):
    """Returns random images in [0, 1], and the same as the model's normalised inputs."""
    pixels = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
    return pixels / 255, model.data_preprocessor({"inputs": pixels})["inputs"]


def masked_and_losses(model, inputs):
    """Returns a masked pass, and the losses under the same mask."""
    with model.fixed_masks():
        masked = model.predict_masked(inputs)
    with model.fixed_masks():
        return masked, model(inputs, mode="loss")


def weights_in_float64(model):
    return {name: value.double().requires_grad_() for name, value in model.state_dict().items()}


def assert_same_gradients(model, weights):
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:  # an idle one would have no gradient, and break DDP
            assert_close(parameter.grad.double(), weights[name].grad, rtol=1e-3, atol=2e-6)


def open_clip_tower(folder):
    return open_clip.create_model(f"local-dir:{folder}").visual


def assert_teacher_gives(teacher, pixels, tokens, attention, registers=0, atol=1e-5):
    """`tokens` (B, T, D) and `attention` (B, H, T, T) are its own library's, with any registers."""
    output = teacher(pixels)
    tokens = torch.cat([tokens[:, :1], tokens[:, 1 + registers :]], dim=1)
    assert_close(output.attention, attention[:, :, 0, 1 + registers :], rtol=1e-3, atol=1e-5)
    assert_close(output.all_features(), tokens, rtol=1e-3, atol=atol)
    rows = torch.tensor([[3, 0]] * len(pixels))
    assert_close(output.features(rows), tokens[:, [3, 0]], rtol=1e-3, atol=atol)
