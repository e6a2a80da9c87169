# The mini encoder, for a CPU. Ours.
mini_backbone = dict(
    arch=dict(embed_dims=192, num_layers=4, num_heads=3, feedforward_channels=768),
    patch_size=8,
)
