"""DAVIS 2017 video object segmentation, semi-supervised."""
