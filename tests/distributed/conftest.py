"""Ranks are processes that talk over gloo on the loopback interface. They start once, and run what tests send them."""

import datetime
import importlib.util
import inspect
import multiprocessing.connection
import os
import socket
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import qruntime as qr

_PATIENCE = 300


def _serve(rank, size, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    torch.set_num_threads(1)
    warnings.simplefilter("error", qr.FallbackWarning)
    timeout = datetime.timedelta(seconds=_PATIENCE)
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=size, timeout=timeout)
    mesh = init_device_mesh("cpu", (size,))
    while job := connection.recv():
        file, name, arguments = job
        try:
            spec = importlib.util.spec_from_file_location("job", file)
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
            torch.manual_seed(0)
            getattr(module, name)(mesh, *arguments)
            connection.send(None)
        except BaseException:
            connection.send(f"rank {rank}: {traceback.format_exc()}")
    dist.destroy_process_group()


class Ranks:
    def __init__(self, size, folders):
        self.size, self.folders, self.processes = size, folders, []

    def start(self):
        context, store = multiprocessing.get_context("spawn"), self.folders.mktemp("gloo") / "store"
        self.connections, theirs = zip(*(context.Pipe() for _ in range(self.size)), strict=True)
        # By its path: pytest imports this file under a name that another process cannot.
        source = f"import runpy; runpy.run_path({__file__!r})['_serve'](*arguments)"
        for rank, connection in enumerate(theirs):
            variables = {"arguments": (rank, self.size, store, connection)}
            self.processes.append(context.Process(target=exec, args=(source, variables), daemon=True))
            self.processes[-1].start()
            connection.close()

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []

    def __call__(self, function, *arguments):
        """Run `function(mesh, *arguments)` on every rank, from the same seed."""
        if not self.processes:
            self.start()
        try:
            for connection in self.connections:
                connection.send((inspect.getfile(inspect.unwrap(function)), function.__name__, arguments))
            pending = list(self.connections)
            while pending:
                ready = multiprocessing.connection.wait(pending, _PATIENCE)
                assert ready, "the ranks did not answer"
                for connection in ready:
                    pending.remove(connection)
                    if failure := connection.recv():
                        pytest.fail(failure, pytrace=False)
        except BaseException:  # The other ranks may be waiting in a collective.
            self.stop()
            raise


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    ranks = Ranks(2, tmp_path_factory)
    yield ranks
    ranks.stop()


@pytest.fixture(scope="session")
def three_ranks(tmp_path_factory):
    ranks = Ranks(3, tmp_path_factory)
    yield ranks
    ranks.stop()
