"""The method's equations in float64, written from the weights alone."""

import math

import torch


def layer_norm(x, weight=1.0, bias=0.0, eps=1e-6):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt() * weight + bias


def linear(w, name, x):
    return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]


def norm(w, name, x):
    return layer_norm(x, w[f"{name}.weight"], w[f"{name}.bias"])


def block(w, name, x, heads=2, fixed=0):
    """For one image (T, D). Returns the output and the attention (H, T, T).

    The first `fixed` tokens are a prompt: they are neither normed nor changed.
    """
    prompt = x[:fixed]
    normed = torch.cat([prompt, norm(w, f"{name}.ln1", x)[fixed:]])
    q, k, v = linear(w, f"{name}.attn.qkv", normed).chunk(3, dim=1)
    q, k, v = (torch.stack(part.chunk(heads, dim=1)) for part in (q, k, v))
    attention = (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1)
    x = x + linear(w, f"{name}.attn.proj", torch.cat(list(attention @ v), dim=1))
    h = linear(w, f"{name}.ffn.layers.0.0", norm(w, f"{name}.ln2", x))
    x = x + linear(w, f"{name}.ffn.layers.1", h * (1 + torch.erf(h / math.sqrt(2))) / 2)
    return torch.cat([prompt, x[fixed:]]), attention


def vit(w, name, image, keep=None, depth=2):
    conv = f"{name}.patch_embed.projection"
    x = torch.conv2d(image[None], w[f"{conv}.weight"], w[f"{conv}.bias"], stride=8)[0].flatten(1).T
    x = torch.cat([w[f"{name}.cls_token"][0], x]) + w[f"{name}.pos_embed"][0]
    if keep is not None:
        x = x[[0, *(keep + 1).tolist()]]
    for index in range(depth):
        x, attention = block(w, f"{name}.layers.{index}", x)
    return x, attention


def patch_map(attention):
    row = attention[:, 0].mean(0)[1:]
    return row / row.sum()


def decode(w, latent, visible, hidden):
    """In the image's own order, as MAE does. Only the patches in the mask take part."""
    embedded = linear(w, "neck.decoder_embed", latent)
    tokens = {0: embedded[0]} | {
        int(i) + 1: token for i, token in zip(visible, embedded[1:], strict=True)
    }
    tokens |= {int(i) + 1: w["neck.mask_token"][0, 0] for i in hidden}
    places = sorted(tokens)
    x = torch.stack([tokens[place] for place in places]) + w["neck.decoder_pos_embed"][0, places]
    for index in range(2):
        x, _ = block(w, f"neck.decoder_blocks.{index}", x)
    return norm(w, "neck.ln1", x)[[places.index(int(i) + 1) for i in hidden]]


def distance(a, b):
    return (a / a.norm(dim=-1, keepdim=True) - b / b.norm(dim=-1, keepdim=True)).square().sum(-1)


def centred(tokens):
    """(B, 1 + N, D), less the mean class token and the mean patch token."""
    first, patches = tokens[:, :1], tokens[:, 1:]
    return torch.cat([first - first.mean(0), patches - patches.mean((0, 1))], dim=1)


def loss(w, image, f_t, visible, hidden, alpha, visible_weight=0.0):
    """One mask's loss. `f_t` holds the teacher's class token, then its patches."""
    latent = norm(w, "backbone.ln1", vit(w, "backbone", image, visible)[0])
    decoded, total = decode(w, latent, visible, hidden), 0
    if alpha < 1:
        total += (1 - alpha) * distance(
            linear(w, "neck.teacher_pred", decoded), f_t[hidden + 1]
        ).mean()
    if alpha > 0:
        f_s = layer_norm(vit(w, "momentum_encoder.encoder", image)[0]).detach()
        total += alpha * distance(linear(w, "neck.student_pred", decoded), f_s[hidden + 1]).mean()
    if visible_weight:
        errors = distance(linear(w, "neck.visible_pred", latent), f_t[[0, *(visible + 1).tolist()]])
        total += visible_weight * (errors[0] + errors[1:].mean()) / 2
    return total


def open_clip_outputs(visual, pixels):
    """Projected tokens and the last block's attention (B, H, T, T), from open_clip's forward."""
    seen, last = {}, visual.transformer.resblocks[-1]
    last.ln_1.register_forward_hook(lambda _, __, output: seen.update(x=output))
    visual.ln_post.register_forward_hook(lambda _, __, output: seen.update(tokens=output))
    mean, std = (torch.tensor(visual.preprocess_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    with torch.no_grad():
        visual.eval()((pixels - mean) / std)
        attention = torch.nn.MultiheadAttention(
            seen["x"].shape[-1], last.attn.num_heads, batch_first=True
        )
        attention.load_state_dict(last.attn.state_dict())
        weights = attention(*[seen["x"]] * 3, average_attn_weights=False)[1]
        return seen["tokens"] @ visual.proj, weights
