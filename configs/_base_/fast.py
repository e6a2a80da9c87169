# The fast recipe's changes to the model, by size. All ours, and beyond the paper.
_one_mask = dict(head=dict(visible_weight=1.0), masker=dict(predicted=1 / 3))
# Four masks share one pass of a large teacher. Short runs learn less from them: see docs/study.md.
_four_masks = dict(head=dict(visible_weight=1.0), masker=dict(masks_per_image=4, predicted=1 / 3))
fast = dict(mini=_one_mask, s=_one_mask, b=_four_masks, l=_four_masks)
