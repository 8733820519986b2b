"""Two processes on gloo that stay up for a whole run, since starting them costs more than any test."""

import contextlib
import datetime
import multiprocessing
import os
import tempfile
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

TIMEOUT = 240


@contextlib.contextmanager
def process_group(directory, rank=0, size=1):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
        patch.setenv("LOCAL_WORLD_SIZE", str(size))
        store, timeout = dist.FileStore(f"{directory}/store", size), datetime.timedelta(seconds=TIMEOUT)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
        try:
            yield
        finally:
            dist.destroy_process_group()


def _serve(directory, rank, pipe):
    torch.set_num_threads(1)
    with process_group(directory, rank, 2):
        for function, arguments, keywords in iter(pipe.recv, None):
            torch.manual_seed(0)
            try:
                function(*arguments, **keywords)
                pipe.send(None)
            except BaseException:  # pytest's own failures are not Exceptions
                pipe.send(f"On rank {rank}:\n{traceback.format_exc()}")


class Pair:
    def __init__(self):
        self.processes, self.pipes = [], []

    def run(self, function, *arguments, **keywords):
        """Calls a module-level function on both ranks."""
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((function, arguments, keywords))
        waiting, failures = list(self.pipes), []
        try:
            while waiting and (ready := wait(waiting, 3 if failures else TIMEOUT)):
                waiting.remove(ready[0])
                failures += filter(None, [ready[0].recv()])
        finally:
            if waiting:  # a rank is stuck in a collective
                self.stop()
        if failures or waiting:
            pytest.fail(failures[0] if failures else "A rank did not finish.", pytrace=False)

    def _start(self):
        context, self.directory = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
        for rank in range(2):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=_serve, args=(self.directory.name, rank, theirs)))
            self.processes[-1].start()
            theirs.close()  # so that a crash reads as the end of the pipe

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.directory.cleanup()
        self.processes, self.pipes = [], []
