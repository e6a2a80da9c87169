"""An encoder or a model as a folder that timm, transformers or ONNX Runtime loads by itself."""

from cmtmae_mm.weights.exports.writer import FORMATS, export_encoder, warn_of_reading, write_checked

__all__ = ["FORMATS", "export_encoder", "warn_of_reading", "write_checked"]
