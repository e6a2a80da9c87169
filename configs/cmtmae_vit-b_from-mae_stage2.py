# Stage 2: a momentum copy of the student joins the teacher in choosing masks and targets.
_base_ = "cmtmae_vit-b_from-mae_stage1.py"

model = dict(
    stage=2,
    stage1_from="work_dirs/cmtmae_vit-b_from-mae_stage1",  # a work folder or a checkpoint
    alpha=0.3,  # paper
    momentum_encoder=dict(type="MomentumEncoder", momentum=0.999),  # ours
)
