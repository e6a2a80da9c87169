"""The sample photos that scikit-image installs."""

from importlib.resources import files
from pathlib import Path

from cmtmae_mm.data.sources.files import ImageFiles

SAMPLE_PHOTOS = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "rocket.jpg",
    "motorcycle_left.png",
    "camera.png",
    "coins.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "retina.jpg",
    "brick.png",
    "grass.png",
    "gravel.png",
    "moon.png",
)


def sample_photos() -> ImageFiles:
    return ImageFiles(Path(str(files("skimage") / "data")), SAMPLE_PHOTOS)
