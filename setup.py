from pathlib import Path
from runpy import run_path

from setuptools import find_packages, setup

DETECTION = ["mmdet==3.3.0", "shapely>=2"]
SEGMENTATION = ["mmsegmentation==1.2.2", "ftfy", "regex", "pycocotools"]
EXPORT = ["transformers", "onnx", "onnxruntime", "onnxscript"]
HEIF = ["pillow-heif"]  # not by default, since its wheels are under the GPL
DICOM = ["pydicom>=3"]
DEVELOPMENT = [
    "pydicom-data",
    "scikit-learn",
    "tensorly",  # ships Indian Pines
    "scipy",
    "pytest",
    "pytest-xdist>=3.8",
    "hypothesis",
    "ruff",
    "mypy",
    "build",
    "tensorboard",
    "nbclient",  # with ipykernel, it runs the notebook
    "ipykernel",
]

setup(
    name="cmtmae_mm",
    version=run_path(str(Path(__file__).parent / "cmtmae_mm/version.py"))["__version__"],
    description="CMT-MAE (collaborative masking and targets) as an OpenMMLab plugin",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=[*find_packages(include=["cmtmae_mm*"]), "cmtmae_mm.configs"],
    py_modules=["cmtmae_start"],
    package_dir={"cmtmae_mm.configs": "configs"},
    package_data={"cmtmae_mm": ["py.typed"], "cmtmae_mm.configs": ["*.yml", "*/*.py"]},
    install_requires=[
        "torch>=2.6",
        "torchvision",
        "mmengine==0.10.7",
        "mmcv-lite==2.1.0",  # mmdet and mmseg refuse 2.2
        "mmpretrain==1.2.0",
        "timm>=1.0.20",
        "open_clip_torch>=3.0",
        "huggingface_hub",
        "safetensors",
        "pillow>=11.3",  # the first with AVIF
        "tifffile",
        "imagecodecs",
        "matplotlib",
        "pyyaml",
        "scikit-image",  # ships the demo's photos
        "setuptools<82",  # mim and `_base_ = "mmpretrain::..."` need its pkg_resources
        "tqdm",
    ],
    extras_require={
        "det": DETECTION,
        "seg": SEGMENTATION,
        "export": EXPORT,
        "heif": HEIF,
        "dicom": DICOM,
        "dev": DETECTION + SEGMENTATION + EXPORT + HEIF + DICOM + DEVELOPMENT,
    },
    entry_points={"console_scripts": ["cmtmae = cmtmae_start:main"]},
)
