"""From an encoder and labels to a model: what `cmtmae finetune` reads and chooses."""
