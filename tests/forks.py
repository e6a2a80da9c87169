"""Runs functions in forked processes, which start without importing anything again."""

import multiprocessing
import os
import traceback
from functools import partial

import pytest
import torch

from tests.support import free_port

TIMEOUT = 300  # seconds


class Forked:
    """Calls `function` in a new process."""

    def __init__(self, function):
        context = multiprocessing.get_context("fork")
        self._outcome, sender = context.Pipe(duplex=False)
        self.process = context.Process(target=self._call, args=(function, sender))
        self.process.start()
        sender.close()

    @staticmethod
    def _call(function, sender):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        try:
            sender.send(("value", function()))
        except pytest.skip.Exception as skip:
            sender.send(("skip", skip.msg))
        except BaseException:
            sender.send(("failure", traceback.format_exc()))

    def result(self):
        """The function's value. Its failure or its skip becomes the test's."""
        try:
            kind, value = (
                self._outcome.recv() if self._outcome.poll(TIMEOUT) else ("failure", "Hung")
            )
        except EOFError:
            self.process.join()
            kind, value = "failure", f"The process ended with {self.process.exitcode}."
        finally:
            self.process.kill()
            self.process.join()
        if kind == "skip":
            pytest.skip(value)
        if kind == "failure":
            pytest.fail(value, pytrace=False)
        return value


def on_two_nodes(function):
    """The values of `function(rank)`, with the variables that torchrun gives a node's one rank."""
    shared = dict(WORLD_SIZE="2", LOCAL_WORLD_SIZE="1", LOCAL_RANK="0")
    shared |= dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())

    def call(rank):
        os.environ.update(shared, RANK=str(rank))
        return function(rank)

    nodes = [Forked(partial(call, rank)) for rank in (0, 1)]
    try:
        return [node.result() for node in nodes]
    finally:
        for node in nodes:
            node.process.kill()
