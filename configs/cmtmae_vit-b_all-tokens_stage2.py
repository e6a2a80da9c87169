# Stage 2 of the paper's method with MILAN's decoder and loss. See docs/method.md.
_base_ = "cmtmae_vit-b_stage2.py"

recipe = "all-tokens"
model = dict(
    stage1_from="work_dirs/cmtmae_vit-b_all-tokens_stage1",
    neck=dict(type="PromptingDecoder"),  # MILAN
    head=dict(tokens="all"),  # MILAN
)
