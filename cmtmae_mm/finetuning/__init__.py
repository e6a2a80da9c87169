"""`cmtmae finetune` and `cmtmae select`: from labels to a model file and its scores."""
