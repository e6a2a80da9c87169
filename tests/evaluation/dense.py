"""Label propagation with an all-pairs affinity, as the protocol states it."""

import torch


def propagate_densely(features, first_labels):
    rows, columns, _ = first_labels.shape
    places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
    near = ((places[:, None] - places).abs() <= 12).all(-1)
    first, recent = (features[0].flatten(0, 1), first_labels.flatten(0, 1)), []
    for frame in features[1:]:
        frame = frame.flatten(0, 1)
        keys, labels = (torch.cat(part) for part in zip(first, *recent[-7:], strict=True))
        affinity = (frame @ keys.T / 0.1).exp() * near.repeat(1, len(keys) // len(frame))
        fifth = affinity.topk(min(5, len(keys))).values[:, -1:]
        affinity = affinity.where(affinity >= fifth, 0)
        recent.append((frame, affinity / affinity.sum(1, keepdim=True) @ labels))
        yield recent[-1][1].view(first_labels.shape)
