"""`cmtmae pretrain`: from a folder of images to an encoder and a verdict on it."""
