"""Every command's arguments. `cmtmae_start` runs this file alone, so it imports none of ours."""

import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Sequence
from pathlib import Path
from runpy import run_path
from typing import Any, NoReturn

# Copies of what the package offers. A test keeps them equal.
MODEL_SIZES = ("mini", "small", "base", "large")
RECIPES = ("paper", "fast", "adapt")
PRECISIONS = ("auto", "fp32", "bf16")
BENCHMARKS = ("linear", "finetune", "detect", "segment", "davis")
FITS = ("crop", "whole", "tiles")
POOLS = ("mean", "cls", "patches")
FORMATS = ("timm", "transformers", "onnx")

# Help texts.
IMAGES = "folders, image files, text files of paths, or tar shards"
ENCODER = "an encoder file, a checkpoint, a work folder, or a public ViT's hub name or folder"
LABELS = (
    "classify: class folders or a CSV; detect: labels in the form of COCO, VOC, YOLO, CVAT or "
    "LabelMe; segment: those, or a folder of photos and masks. A data set's root gives both splits"
)
MODEL = "a finished finetune work folder, or its model.safetensors"
DAVIS_ROOT = "the folder that holds JPEGImages, Annotations and ImageSets"
REHEARSAL = (
    "instead, time and check a few steps of both stages of a config "
    "(default: ViT-B on a GPU, mini on a CPU)"
)

Add = Callable[..., Any]  # a parser's `add_argument`
DECLARATIONS: dict[str, Callable[[Add], None]] = {}


class Parser(ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # so that `--range -1:88` is a value

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {message}\nSee `{self.prog} --help`.\n")


def parse(arguments: Sequence[str] | None) -> dict[str, Any]:
    """Returns the name of the `command`, and the arguments of its function in commands.py."""
    parser = Parser(prog="cmtmae", description="Pre-train ViTs with CMT-MAE, and use them.")
    version = run_path(str(Path(__file__).parents[1] / "version.py"))["__version__"]
    parser.add_argument("--version", action="version", version=f"cmtmae {version}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, declare in DECLARATIONS.items():
        subparser = commands.add_parser(name, help=declare.__doc__, description=declare.__doc__)
        subparser.set_defaults(command=name)
        declare(subparser.add_argument)
    return vars(parser.parse_args(arguments))


def command(declare: Callable[[Add], None]) -> Callable[[Add], None]:
    """Makes a function declare the command of its name. Its docstring is the summary."""
    DECLARATIONS[declare.__name__.replace("_", "-")] = declare
    return declare


@command
def demo(add: Add) -> None:
    """Run both stages of the paper's method on a few sample photos."""
    add("--work-dir", type=Path, default=Path("work_dirs/demo"), metavar="D")


@command
def pretrain(add: Add) -> None:
    """Pre-train an encoder on a folder of images. Run it again to resume."""
    add("images", nargs="+", metavar="IMAGES", help=IMAGES)
    add("--work-dir", required=True, metavar="D", help="where the run is kept")
    add("--model", choices=MODEL_SIZES, help="default: by the hardware and the images")
    add("--recipe", choices=RECIPES, help="default: fast, or adapt from a public --init")
    add("--teacher", metavar="NAME", help="any ViT: a hub name, a folder, ARCH:TAG or an ENCODER")
    add("--epochs", type=float, metavar="N", help="of both stages together")
    add("--batch-size", type=int, metavar="N", help="images per optimiser step, over all devices")
    _size(add, "by the model and the hardware")
    add("--val", metavar="DIR", help="held-out images; class folders give a verdict")
    add("--init", metavar="ENCODER", help=f"start from {ENCODER}")
    add("--precision", choices=PRECISIONS, default="auto", help="auto takes the fastest")
    add("--no-compile", dest="compile", action="store_false", help="never use torch.compile")
    add("--store-gib", type=float, metavar="N", help="the most memory for the fast recipe's store")
    _run_options(add)
    _custom_imports(add)


@command
def doctor(add: Add) -> None:
    """Check the installation, the devices and the teachers, and time a training step."""
    add("--teacher", metavar="NAME", help="try this teacher instead of the default ones")
    add("--train", nargs="?", const="", metavar="CONFIG", help=REHEARSAL)
    add("--devices", type=int, metavar="N", help="with --train (default: every GPU)")
    _overrides(add)
    _json(add)


@command
def select(add: Add) -> None:
    """Choose typical and diverse photos to label."""
    add("encoder", metavar="ENCODER", help=ENCODER)
    _images_to(add, "FILE.csv")
    add("-n", type=int, required=True, metavar="N", help="how many")
    add("--labelled", metavar="LABELS", help="an earlier choice, which this one extends")
    add("--seed", type=int, default=0, metavar="N")
    _size(add, "the encoder's, and smaller for many photos on a CPU")
    _reading(add)
    _custom_imports(add)


@command
def finetune(add: Add) -> None:
    """Train a classifier, segmenter or detector on your labels. Run it again to resume."""
    add("task", metavar="TASK", help="classify, segment or detect")  # `finetune` checks it
    add("encoder", metavar="ENCODER", help=f"a timm ConvNet or Swin, a finished model, {ENCODER}")
    add("--train", required=True, metavar="LABELS", help=LABELS)
    add("--val", metavar="LABELS", help="default: the val split of --train, or else a fifth of it")
    add("--work-dir", required=True, metavar="D", help="where the run is kept")
    add("--epochs", type=int, metavar="N", help="default: by the hardware and the photos")
    add("--batch-size", type=int, metavar="N", help="photos per step, over all devices")
    _size(add, "by the hardware, in the photos' shape")
    add(
        "--unlabelled",
        nargs="+",
        metavar="IMAGES",
        help="photos that a teacher labels for the model",
    )
    add(
        "--teacher",
        metavar="ENCODER|MODEL",
        help="with --unlabelled (default: DINOv2, by the hardware)",
    )
    add(
        "--multi-label",
        action="store_true",
        help="classify: a photo may have any number of classes",
    )
    _tile(add, "where the objects would be too small")
    add("--no-flip", dest="flip", action="store_false", help="never mirror: left and right matter")
    _run_options(add)


@command
def evaluate(add: Add) -> None:
    """Score a fine-tuned model on labelled photos."""
    add("model", metavar="MODEL", help=MODEL)
    add("labels", metavar="LABELS", help="as for finetune --train")
    add("-o", "--output", type=Path, metavar="DIR", help="for a report, and the scores as JSON")
    add(
        "--split",
        choices=["train", "val", "test"],
        help="of a data set that has several (default: val)",
    )
    _tile(add, "the model's")
    _reading(add)
    _json(add)


@command
def predict(add: Add) -> None:
    """Write a fine-tuned model's predictions for new photos."""
    add("model", metavar="MODEL", help=MODEL)
    _images_to(add, "DIR")
    add("--show", action="store_true", help="also draw them on the photos")
    add(
        "--threshold",
        action="append",
        type=_threshold,
        metavar="[CLASS=]T",
        help="the least score, from 0 to 1",
    )
    add("--probabilities", action="store_true", help="classify: add a column for each class")
    _tile(add, "the model's")
    _reading(add)


@command
def probe(add: Add) -> None:
    """Score an encoder by k-NN and a linear classifier."""
    add("encoder", metavar="ENCODER", help=ENCODER)
    add("--train", required=True, metavar="DIR", help="class folders to learn from")
    add("--val", required=True, metavar="DIR", help="class folders to score")
    _fitting(add, "the encoder's")
    _json(add)
    _custom_imports(add)


@command
def embed(add: Add) -> None:
    """Write the features of images."""
    add("encoder", metavar="ENCODER", help=ENCODER)
    _images_to(add, "FILE.npz")
    add("--pool", choices=POOLS, default="mean", help="the tokens kept (default: mean)")
    add("--standardise", nargs="+", metavar="IMAGES", help="even out the channels over these")
    _fitting(add, "the encoder's")
    _custom_imports(add)


@command
def show(add: Add) -> None:
    """Draw attention, mask, error and features for some images."""
    add("checkpoint", type=Path, metavar="CHECKPOINT", help="a checkpoint or a work folder")
    _images_to(add, "FILE.png")
    _fitting(add, "the model's")
    _custom_imports(add)


@command
def export(add: Add) -> None:
    """Write an encoder or a fine-tuned model for timm, transformers or ONNX Runtime."""
    add("source", metavar="ENCODER|MODEL", help=f"a fine-tuned model, {ENCODER}")
    add("--to", choices=FORMATS, required=True)
    add("--encoder-only", action="store_true", help="leave out a fine-tuned model's head")
    add("-o", "--output", type=Path, required=True, metavar="DIR")
    _custom_imports(add)


@command
def transfer(add: Add) -> None:
    """Run the paper's benchmarks for some encoders, and write a table. Run it again to resume."""
    add("encoders", nargs="+", metavar="ENCODER", help=ENCODER)
    add("--data", required=True, metavar="DIR", help="holds imagenet, coco, ade and DAVIS")
    add("--work-dir", required=True, metavar="D", help="where the runs and table.md are kept")
    add("--tasks", nargs="+", choices=BENCHMARKS, help="default: all")
    add("--devices", type=int, default=1, metavar="N", help="GPUs to use")
    _json(add)


@command
def davis(add: Add) -> None:
    """Propagate each video's first mask, and score the result."""
    add("encoder", metavar="ENCODER", help=ENCODER)
    add("-o", "--output", type=Path, required=True, metavar="DIR")
    add("--compare", metavar="ENCODER", help="score this one too, and draw both in DIR/compare")
    _videos(add)
    _custom_imports(add)


@command
def davis_score(add: Add) -> None:
    """Score a folder of masks as the DAVIS 2017 evaluator does."""
    add("results", type=Path, metavar="RESULTS", help="VIDEO/FRAME.png masks")
    _videos(add)


@command
def train(add: Add) -> None:
    """Train from a config."""
    _config(add)
    add("--resume", nargs="?", const="auto", metavar="CHECKPOINT", help="default: the newest")
    add("--amp", action="store_true", help="mixed precision, on a GPU")
    add("--auto-scale-lr", action="store_true", help="scale the learning rate with the total batch")
    add("--no-validate", action="store_true", help="do not evaluate during training")


@command
def test(add: Add) -> None:
    """Evaluate a downstream checkpoint."""
    _config(add)
    add("checkpoint", metavar="CHECKPOINT")
    add("--out", type=Path, metavar="FILE.json", help="also write the metrics here")
    add("--show-dir", type=Path, metavar="DIR", help="draw the predictions here")


# Arguments that several commands share.


def _config(add: Add) -> None:
    add("config", metavar="CONFIG", help="a config file, or the name of a shipped one")
    add("--work-dir", metavar="D", help="default: work_dirs/CONFIG")
    _overrides(add)
    add("--launcher", choices=["none", "pytorch", "slurm"], default="none")
    add("--local-rank", "--local_rank", type=int, help="ignored; torchrun sets LOCAL_RANK")


def _overrides(add: Add) -> None:
    add("--cfg-options", nargs="+", action="extend", type=_pair, metavar="K=V", help="overrides")


def _videos(add: Add) -> None:
    add("root", type=Path, metavar="DAVIS_ROOT", help=DAVIS_ROOT)
    add("--split", default="val", help="a list in ImageSets/2017 (default: val)")
    _json(add)


def _run_options(add: Add) -> None:
    add("--devices", type=int, default=1, metavar="N", help="GPUs to use")
    add("--seed", type=int, default=0, metavar="N")
    _reading(add)
    _json(add)


def _images_to(add: Add, output: str) -> None:
    add("images", nargs="+", metavar="IMAGES", help=IMAGES)
    add("-o", "--output", type=Path, required=True, metavar=output)


def _json(add: Add) -> None:
    add("--json", dest="as_json", action="store_true", help="print one JSON object")


def _size(add: Add, default: str) -> None:
    add("--image-size", type=_image_size, metavar="H[xW]", help=f"default: {default}")


def _tile(add: Add, default: str) -> None:
    text = f"segment and detect: work in tiles of this many pixels (default: {default})"
    add("--tile", type=_tile_size, metavar="H[xW]|off", help=text)


def _fitting(add: Add, size: str) -> None:
    _size(add, size)
    add("--fit", choices=FITS, help="default: the encoder's, or crop, and tiles past 2:1")
    _reading(add)


def _reading(add: Add) -> None:
    add("--exclude", action="append", metavar="GLOB", help="leave these files or folders out")
    add("--bands", type=_bands, metavar="R,G,B,...|all", help="counted from 1")
    add("--range", type=_range, metavar="LOW:HIGH", help="black and white in files over 8 bits")


def _custom_imports(add: Add) -> None:
    add("--custom-imports", action="append", metavar="MODULE", help="defines your own parts")


# Types of values.


def _pair(text: str) -> str:
    if "=" not in text:
        raise ArgumentTypeError(f"{text!r} is not like KEY=VALUE")
    return text


def _bands(text: str) -> tuple[int, ...] | str:
    if text == "all":
        return text
    if not re.fullmatch(r"\d+( *, *\d+)*", text):
        raise ArgumentTypeError(f"{text!r} is not `all`, or a list of bands like 4,3,2")
    return tuple(map(int, text.split(",")))


def _threshold(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    try:
        return name, float(value)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not like 0.8 or crack=0.2") from None


def _range(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a range like 0:4095") from None
    return low, high


def _tile_size(text: str) -> tuple[int, int] | str:
    return text if text == "off" else _image_size(text)


def _image_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)(?:[xX](\d+))?", text)
    if not match:
        raise ArgumentTypeError(f"{text!r} is not a size like 224 or 192x256")
    return int(match[1]), int(match[2] or match[1])
