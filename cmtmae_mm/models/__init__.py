"""The networks and the method, registered in mmpretrain's `MODELS`.

Start with `CMTMAE.predict_masked` in cmtmae.py, which is the paper's figure. Its steps are in:

    teachers/, momentum.py    the frozen networks, which see the whole image
    masker.py                 choosing the mask from their attention
    backbone.py               the student, which sees the visible patches
    decoder.py                predicting the hidden ones
    loss.py                   the targets and the terms of the loss

Shapes: B images, C channels, N patches, V visible, M masked, T tokens, K picked tokens, H heads,
D width, R masks for each image.
In pre-training, token 0 is the class token and token 1 + i is patch i. Registers are dropped, and
the patches' mean stands in for a missing class token.
"""

from cmtmae_mm.models.backbone import CMTMAEViT
from cmtmae_mm.models.cmtmae import CMTMAE
from cmtmae_mm.models.decoder import CMTMAEDecoder, Decoder, PromptingDecoder
from cmtmae_mm.models.encoder import EncoderClassifier
from cmtmae_mm.models.loss import CMTMAEHead, FeatureTerm, LossTerm, Step
from cmtmae_mm.models.masker import CollaborativeMasker, Mask, Masker
from cmtmae_mm.models.momentum import MomentumEncoder
from cmtmae_mm.models.preprocessor import BatchPreprocessor
from cmtmae_mm.models.sources import TeacherOutput
from cmtmae_mm.models.student import Student
from cmtmae_mm.models.teachers import CLIPTeacher, Teacher, ViTTeacher
from cmtmae_mm.models.tokens import take

__all__ = [
    "CMTMAE",
    "BatchPreprocessor",
    "CLIPTeacher",
    "CMTMAEDecoder",
    "CMTMAEHead",
    "CMTMAEViT",
    "CollaborativeMasker",
    "Decoder",
    "EncoderClassifier",
    "FeatureTerm",
    "LossTerm",
    "Mask",
    "Masker",
    "MomentumEncoder",
    "PromptingDecoder",
    "Step",
    "Student",
    "Teacher",
    "TeacherOutput",
    "ViTTeacher",
    "take",
]
