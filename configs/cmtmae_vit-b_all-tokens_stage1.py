# Stage 1 of the paper's method with MILAN's decoder and loss. See docs/method.md.
_base_ = "cmtmae_vit-b_stage1.py"

recipe = "all-tokens"
model = dict(
    neck=dict(type="PromptingDecoder"),  # MILAN
    head=dict(tokens="all"),  # MILAN
)
