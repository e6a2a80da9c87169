# The fast recipe's changes to the model, by size. All ours, and beyond the paper.
_on_gpus = dict(
    head=dict(visible_weight=1.0),
    masker=dict(masks_per_image=4, predicted=1 / 3),
)
fast = dict(
    mini=dict(head=dict(visible_weight=1.0), masker=dict(predicted=1 / 3)),
    s=_on_gpus,
    b=_on_gpus,
    l=_on_gpus,
)
