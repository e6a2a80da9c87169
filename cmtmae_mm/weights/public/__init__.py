"""Published models, in timm's, transformers' or open_clip's form.

`read_public` gives any of them as a `PublicModel`, and `to_encoder` gives that as our weights.
"""

from cmtmae_mm.weights.public.reader import explaining_read_errors, public_name, read_public

__all__ = ["explaining_read_errors", "public_name", "read_public"]
