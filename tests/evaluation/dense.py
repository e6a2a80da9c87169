"""Label propagation with an all-pairs affinity, as the protocol states it."""

import torch


def propagate_densely(features, first_labels):
    rows, columns, _ = first_labels.shape
    places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
    is_near = ((places[:, None] - places).abs() <= 12).all(-1)
    frames = features.flatten(1, 2)
    labels = [first_labels.flatten(0, 1)]
    for index in range(1, len(frames)):
        context = [0, *range(max(1, index - 7), index)]
        keys = frames[context].flatten(0, 1)
        key_labels = torch.cat([labels[earlier] for earlier in context])
        affinity = (frames[index] @ keys.T / 0.1).exp() * is_near.repeat(1, len(context))
        fifth_best = affinity.topk(min(5, len(keys))).values[:, -1:]
        affinity = affinity.where(affinity >= fifth_best, 0)
        labels.append(affinity / affinity.sum(1, keepdim=True) @ key_labels)
        yield labels[-1].view(first_labels.shape)
