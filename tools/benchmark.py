#!/usr/bin/env python
"""Times this package against plain and stock implementations. See docs/performance.md."""

import json
import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path

import cmtmae_mm  # noqa: F401  (makes mmpretrain importable)

# isort: split
from bench import quality, speed


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    if arguments.quality:
        report = quality.measure(arguments)
        print_table = quality.print_table
    elif arguments.counts:
        from bench import counts  # which needs a recent torch's inductor

        report = counts.measure(arguments.batch_size)
        print_table = counts.print_table
    else:
        report = speed.measure(arguments)
        print_table = speed.print_table
    if arguments.json:
        print(json.dumps(report))
    else:
        print_table(report)


def parse_arguments(argv: list[str] | None) -> Namespace:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--only",
        nargs="+",
        choices=speed.CONTENDERS,
        default=speed.default_contenders(),
        metavar="NAME",
        help=", ".join(speed.CONTENDERS),
    )
    add("--images", type=Path, help="a folder for the loaders (default: made from sample photos)")
    add(
        "--batch-size",
        type=int,
        help="masked crops a step (default: 8, 128 on a GPU, 512 for --counts)",
    )
    add("--rounds", type=int, default=9)
    add("--compile", action=BooleanOptionalAction, help="our blocks (default: on a GPU)")
    add("--json", action="store_true", help="print one JSON object")
    add("--profile", type=Path, nargs="?", const=Path("work_dirs/traces"), metavar="DIR")
    add("--counts", action="store_true", help="count a step's FLOPs, bytes and kernels instead")

    add = parser.add_argument_group("time to quality, instead of the steps").add_argument
    add("--quality", type=Path, nargs=2, metavar=("TRAIN", "VAL"), help="class folders")
    add("--runs", nargs="+", default=quality.RUNS, metavar="RUN", help="such as 'fast --epochs 3'")
    add("--released", type=Path, metavar="CHECKOUT", help="of the release to compare with")
    add("--peer-python", default=sys.executable, metavar="PYTHON", help="one with lightly-train")
    add("--work-dir", type=Path, default=Path("work_dirs/benchmark"), metavar="D")

    arguments = parser.parse_args(argv)
    if any(quality.contender_of(run) not in quality.CONTENDERS for run in arguments.runs):
        parser.error(f"each of --runs begins with one of {', '.join(quality.CONTENDERS)}")
    if arguments.images and not arguments.images.is_dir():
        parser.error(f"there is no folder {arguments.images}")
    if arguments.rounds < 1 or (arguments.batch_size and arguments.batch_size % 4):
        parser.error("--rounds must be 1 or more, and --batch-size a multiple of 4")
    return arguments


if __name__ == "__main__":
    main()
