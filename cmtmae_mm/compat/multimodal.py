"""Keeps `mmpretrain.models` importable beside transformers 5.

With pycocotools also installed, mmpretrain imports its multimodal models, which subclass classes
that transformers 5 removed. Can go when mmpretrain supports transformers 5.
"""

from mmpretrain.utils import dependency

if dependency.satisfy_requirement("transformers>=5"):
    dependency.WITH_MULTIMODAL = False
