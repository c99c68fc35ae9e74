"""Real processes, joined over the loopback interface, that run a test's function."""

import multiprocessing
import multiprocessing.connection
import os
import traceback
from datetime import timedelta

import torch
from torch import distributed as dist

SECONDS = 120


def _serve(backend, rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = timedelta(seconds=SECONDS / 2)
    dist.init_process_group(backend, f"file://{store}", timeout, size, rank)
    while True:
        function, device, arguments = pipe.recv()
        torch.manual_seed(0)  # so that every rank makes the same whole problem
        try:
            function(device, *arguments)
        except BaseException:
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)


class Ranks:
    """They serve one test after another, since starting them takes seconds."""

    def __init__(self, size, folders, backend="gloo"):
        self._backend = backend
        self.size, self._folders, self._pipes, self._processes = size, folders, [], []

    def run(self, function, device, *arguments):
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, device, arguments))
        ready = multiprocessing.connection.wait
        waiting, failure = list(self._pipes), None
        while waiting and not failure:
            pipes = ready(waiting, SECONDS)
            failure = None if pipes else "a rank hangs"
            for pipe in pipes:
                waiting.remove(pipe)
                failure = failure or pipe.recv()
        if failure:
            self.stop()  # the others may be waiting in a collective
            raise AssertionError(failure)

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._pipes, self._processes = [], []

    def _start(self):
        context, store = (
            multiprocessing.get_context("spawn"),
            self._folders.mktemp("ranks") / "store",
        )
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            self._processes.append(
                context.Process(target=_serve, args=(self._backend, rank, self.size, store, theirs))
            )
            self._processes[-1].start()
            theirs.close()
