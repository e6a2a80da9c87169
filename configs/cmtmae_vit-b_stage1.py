# Stage 1 of the paper's method: ViT-B/16 on ImageNet-1K. docs/method.md explains each choice.
_base_ = "_base_/pretrain.py"

model = dict(
    type="CMTMAE",
    stage=1,
    backbone=dict(type="CMTMAEViT", arch="b", img_size=224, patch_size=16, with_cp=False),  # paper
    target_generator=dict(  # paper: CLIP. Ours: this one.
        type="CLIPTeacher", model_name="ViT-B-16", pretrained="openai"
    ),
    # MAE: the ratio. Ours: the strategy.
    masker=dict(type="CollaborativeMasker", ratio=0.75, strategy="keep_sampled"),
    neck=dict(  # MAE
        type="CMTMAEDecoder", decoder_embed_dim=512, decoder_depth=8, decoder_num_heads=16
    ),
    head=dict(type="CMTMAEHead", target="features", distance="unit"),  # ours
    data_preprocessor=dict(type="BatchPreprocessor"),
    compile_blocks="auto",  # ours: for a long run on a GPU
)
