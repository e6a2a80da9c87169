# Stage 2: a momentum copy of the student joins the teacher in choosing masks and targets.
_base_ = "cmtmae_vit-mini_stage1.py"

model = dict(
    stage=2,
    stage1_from="work_dirs/cmtmae_vit-mini_stage1",  # a work folder or a checkpoint
    # alpha is the paper's 0.3. Under CLIP it rises to that; see docs/method.md.
    momentum_encoder=dict(type="MomentumEncoder", momentum=0.99),  # ours, for a short run
)
param_scheduler = dict(warmup=0.05)  # ours: a short one
