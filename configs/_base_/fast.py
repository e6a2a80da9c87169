# The fast recipe, as changes to the paper's configs. cmtmae_vit-*_fast_stage*.py apply them, and
# `cmtmae pretrain --recipe fast` runs those. docs/fast-recipe.md has the evidence.
# Every number is ours, and goes beyond the paper.
fast = dict(
    every_size=dict(
        recipe="fast",
        model=dict(head=dict(visible_weight=1.0), masker=dict(predicted=1 / 3), suit_mini=False),
        # The store takes 16 steps of new crops, and 48 more show them again. ViT-B's needs 40 GiB.
        train_cfg=dict(store=dict(times_seen=4, steps=16, gib=48)),
        optim_wrapper=dict(optimizer=dict(type="MuonAdamW")),
    ),
    # Only mini has been trained often enough to tune it further.
    mini=dict(
        model=dict(
            target_generator=dict(scale=0.75),
            head=dict(terms=[dict(type="PooledTerm", contrast=0.5)]),
            masker=dict(predicted=1 / 6),
            neck=dict(decoder_depth=1),
        ),
        train_dataloader=dict(batch_size=64, dataset=dict(area=(0.8, 1.0))),
        train_cfg=dict(
            max_epochs=8.75,  # of 10 in all
            # The teacher costs ten times the student's step, so each crop is seen more often.
            store=dict(times_seen=12, steps=50, gib=2, mirror=True, shift=0.5),
        ),
        default_hooks=dict(whiten=dict(type="WhitenHook", residual_scale=0.1)),
        optim_wrapper=dict(
            optimizer=dict(lr=6e-3, ns_steps=3),
            paramwise_cfg=dict(custom_keys={"patch_embed.projection.weight": dict(muon=True)}),
        ),
        param_scheduler=dict(type="WarmupLinearLR", warmup=0.05),
    ),
    # Stage 2 adds little at that size. It has an eighth of the steps, at a quarter of the rate.
    mini_stage2=dict(
        train_cfg=dict(max_epochs=1.25),
        optim_wrapper=dict(optimizer=dict(lr=1.5e-3)),
    ),
)
