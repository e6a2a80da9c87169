_base_ = "stock_stage1.py"

model = dict(stage=2, stage1_from="work_dirs/stock_stage1")
