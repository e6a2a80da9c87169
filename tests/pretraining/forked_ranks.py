"""Has torch's launcher fork the ranks of a command, which then import nothing again."""

import torch
from torch.distributed.launcher import api

from cmtmae_mm.cli import main


def fork_ranks(monkeypatch):
    launch_agent = api.launch_agent

    def launch_forks(config, python, arguments, **options):
        assert arguments[:2] == ["-m", "cmtmae_mm"]
        config.start_method = "fork"
        return launch_agent(config, _run_rank, arguments[2:], **options)

    monkeypatch.setattr(api, "launch_agent", launch_forks)


def _run_rank(*arguments):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    assert main(arguments) == 0
