"""Runs the launcher scripts of `tools/` without waiting for each process to import the package.

The script itself runs, with a stand-in for Python that only notes its command. That command is then
carried out in a fork of this process, and torchrun forks its workers too.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from torch.distributed import TCPStore
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous
from torch.distributed.launcher import elastic_launch

from tests.forks import TIMEOUT, Forked
from tests.support import ROOT, free_port, launcher_env

NOTING_PYTHON = """#!/usr/bin/env bash
printf '%s\\0' "$@" > "$0.$$.arguments"
env -0 > "$0.$$.environment"
"""


class Command(NamedTuple):
    arguments: list[str]  # Python's
    environment: dict[str, str]


def launch(script, *arguments, **variables):
    """Runs `tools/SCRIPT` on one node, and checks that it succeeds."""
    codes = [process.result() for process in _start(script, arguments, variables)]
    assert set(codes) == {0}


def launch_on_two_nodes(config, *options, folders=(".", "."), **variables):
    """Returns the exit codes of `dist_train.sh` on two nodes, which start in these folders."""
    shared = {"NNODES": "2", "PORT": free_port(), **variables}
    processes = []
    for rank, folder in enumerate(folders):
        node_variables = shared | {"NODE_RANK": str(rank)}
        processes += _start("dist_train.sh", [config, 1, *options], node_variables, folder)
    try:
        return [process.result() for process in processes]
    finally:
        for process in processes:
            process.process.terminate()


def _start(script, arguments, variables, folder="."):
    command_line = [ROOT / "tools" / script, *map(str, arguments)]
    environment = launcher_env() | variables
    if torch.cuda.is_available():  # which a fork cannot use
        return [Forked(partial(subprocess.call, command_line, env=environment, cwd=folder))]
    commands = _python_commands(command_line, environment)
    return [Forked(partial(_carry_out, command, folder)) for command in commands]


def _python_commands(command_line, environment):
    with TemporaryDirectory() as scratch:
        python = Path(scratch, "python")
        python.write_text(NOTING_PYTHON)
        python.chmod(0o755)
        subprocess.run(command_line, env=environment | {"PYTHON": str(python)}, check=True)
        commands = []
        for file in Path(scratch).glob("*.arguments"):
            assignments = _items_in(file.with_suffix(".environment"))
            commands.append(Command(_items_in(file), dict(a.split("=", 1) for a in assignments)))
        return commands


def _items_in(file):
    return file.read_text().split("\0")[:-1]


def _carry_out(command, folder):
    """Returns the exit code."""
    os.environ.update(command.environment)
    os.chdir(folder)
    match command.arguments:
        case ["-m", "torch.distributed.run", *arguments]:
            options = torchrun.parse_args(["--start-method=fork", "--run-path", *arguments])
            settings, _, script_and_arguments = torchrun.config_from_args(options)
            static_tcp_rendezvous.TCPStore = _store_served_by_another_process
            try:
                elastic_launch(settings, _run_script)(*script_and_arguments)
            except ChildFailedError:
                return 1
        case ["-u", script, *arguments]:
            _run_script(script, *arguments)
        case _:
            raise ValueError(f"The launcher runs Python with {command.arguments}.")
    return 0


def _store_served_by_another_process(host, port, nodes, is_master, timeout, **options):
    """A worker that is forked beside the server's thread may inherit a held lock, and hang."""
    context = multiprocessing.get_context("fork")
    listening = context.Event()

    def serve():
        server = TCPStore(host, port, is_master=True, wait_for_workers=False, **options)
        listening.set()
        multiprocessing.parent_process().join()
        del server

    if is_master:
        context.Process(target=serve, daemon=True).start()
        assert listening.wait(TIMEOUT)
    return TCPStore(host, port, nodes, is_master=False, timeout=timeout)


def _run_script(script, *arguments):
    """Returns after a success, since torchrun waits for a forked worker's value."""
    sys.argv = [script, *arguments]
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise
