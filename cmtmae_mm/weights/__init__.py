"""Files of weights: reading, writing and converting them.

`encoder_file.read_encoder` is the way in for anything that serves as an ENCODER: our own files
(`checkpoints`), another project's file of tensors (`bare`), or a published model (`public`).
"""
