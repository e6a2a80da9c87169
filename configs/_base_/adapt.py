# The adapt recipe, which continues from public weights, as changes to the paper's configs.
# `cmtmae pretrain --recipe adapt` applies them. docs/adapting.md has the evidence.
# Every number is ours.
adapt = dict(
    recipe="adapt",
    model=dict(
        head=dict(visible_weight=1.0),
        masker=dict(predicted=1 / 3),
        neck=dict(decoder_embed_dim=128, decoder_depth=2, decoder_num_heads=4),
        suit_mini=False,
    ),
    train_dataloader=dict(dataset=dict(area=(0.6, 1.0))),
    optim_wrapper=dict(
        optimizer=dict(lr=2e-4),
        paramwise_cfg=dict(
            layer_decay=0.85,
            # The decoder is new. The head on the visible tokens is fitted before the first step.
            custom_keys={"neck.": dict(lr_mult=5), "neck.visible_pred": dict(lr_mult=1)},
        ),
    ),
    auto_scale_lr=dict(enable=False),
    param_scheduler=dict(warmup=0.1),
    default_hooks=dict(adapt=dict(type="AdaptHook", standardise=True)),
)
