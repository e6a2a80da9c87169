# The fast recipe. All ours, and beyond the paper; docs/performance.md has the evidence.
_model = dict(head=dict(visible_weight=1.0), masker=dict(predicted=1 / 3), suit_mini=False)
fast_recipe = dict(
    model=_model,
    # A window is 16 steps of new crops and 48 that show them again. ViT-B's takes 40 GiB in all.
    train_cfg=dict(store=dict(times_seen=4, steps=16, gib=48)),
    optim_wrapper=dict(optimizer=dict(type="MuonAdamW")),
)
# Its teacher costs ten times its own step.
fast_mini = dict(
    model=_model,
    train_cfg=dict(store=dict(times_seen=8, steps=50, gib=2)),
    optim_wrapper=dict(optimizer=dict(type="MuonAdamW", lr=3e-3, ns_steps=3)),
)
# What `cmtmae pretrain` adds to that. Stage 1 then has most of the steps.
tuned_mini = dict(
    model=dict(
        target_generator=dict(scale=0.75),
        head=dict(terms=[dict(type="PooledTerm", contrast=0.5)]),
        masker=dict(predicted=1 / 6),
        neck=dict(decoder_depth=1),
    ),
    train_dataloader=dict(dataset=dict(area=(0.8, 1.0))),
    train_cfg=dict(store=dict(times_seen=12, mirror=True, shift=0.5)),
    default_hooks=dict(whiten=dict(type="WhitenHook", residual_scale=0.1)),
    optim_wrapper=dict(
        optimizer=dict(lr=6e-3),
        paramwise_cfg=dict(custom_keys={"patch_embed.projection.weight": dict(muon=True)}),
    ),
    param_scheduler=dict(type="WarmupLinearLR", warmup=0.05),
)
