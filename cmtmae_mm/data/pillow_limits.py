"""Pillow's limits and Python's warning filters, which all the threads of a process share."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from PIL import Image, PngImagePlugin

from cmtmae_mm.data.bands import MAX_PIXELS

MAX_TEXT = 64 * 2**20  # of a PNG's text or colour profile

_lock = threading.Lock()
_decoders = 0
_undo = ExitStack()


@contextmanager
def raised_limits() -> Iterator[None]:
    """The first thread that decodes raises them, and the last gives the program its own back."""
    global _decoders
    with _lock:
        if not _decoders:
            _undo.enter_context(_our_settings())
        _decoders += 1
    try:
        yield
    finally:
        with _lock:
            _decoders -= 1
            if not _decoders:
                _undo.close()


@contextmanager
def _our_settings() -> Iterator[None]:
    limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
    # Pillow warns above its limit of pixels, and refuses above twice that.
    Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = MAX_PIXELS // 2, MAX_TEXT
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = limits
