"""Two real processes over gloo on loopback, which stay up and run the functions sent to them."""

import contextlib
import datetime
import faulthandler
import itertools
import multiprocessing
import os
import pickle
import time
import traceback
import warnings

import torch
import torch.distributed as dist

import recoup

SIZE = 2
#: Far above what any case takes, so that only a hang reaches it.
TIMEOUT_SECONDS = 90


class RankError(AssertionError):
    pass


class Ranks:
    """After a failure the pair is replaced, as a collective may have been left half done."""

    def __init__(self, folder, start_method="forkserver"):
        self._files = (folder / f"rendezvous-{number}" for number in itertools.count())
        self._context = multiprocessing.get_context(start_method)
        # Each new pair is forked from one process that has done the slow imports.
        self._context.set_forkserver_preload(["support.ranks.preload"])
        self._workers = []

    def run(self, function, *args, **kwargs):
        """Returns what `function` returns on each rank."""
        if not self._workers:
            self._start()
        try:
            for _, pipe in self._workers:
                pipe.send((function, args, kwargs))
            return self._collect()
        except BaseException:
            self.stop()
            raise

    def stop(self):
        workers, self._workers = self._workers, []
        for process, pipe in workers:
            process.kill()
            process.join(TIMEOUT_SECONDS)
            pipe.close()

    def _start(self):
        address = next(self._files).as_uri()
        for rank in range(SIZE):
            ours, theirs = self._context.Pipe()
            process = self._context.Process(
                target=_serve, args=(theirs, address, rank), daemon=True
            )
            with _inherited_import_path():
                process.start()
            theirs.close()
            self._workers.append((process, ours))

    def _collect(self):
        deadline = time.monotonic() + TIMEOUT_SECONDS + 5
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self._workers)}
        results = [None] * SIZE
        while waiting:
            ready = multiprocessing.connection.wait(list(waiting), deadline - time.monotonic())
            if not ready:
                raise RankError(f"ranks {list(waiting.values())} hang")
            for pipe in ready:
                rank = waiting.pop(pipe)
                failure, results[rank] = pickle.loads(pipe.recv_bytes())
                if failure:
                    raise RankError(f"on rank {rank}:\n{failure}")
        return results


@contextlib.contextmanager
def _inherited_import_path():
    """Before Python 3.13 the fork server does not get `sys.path` for what it preloads."""
    before = os.environ.get("PYTHONPATH")
    tests = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [tests, before]))
    try:
        yield
    finally:
        del os.environ["PYTHONPATH"]
        if before is not None:
            os.environ["PYTHONPATH"] = before


def _serve(pipe, address, rank):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(WORLD_SIZE=str(SIZE), LOCAL_WORLD_SIZE=str(SIZE))
    timeout = datetime.timedelta(seconds=2 * TIMEOUT_SECONDS)
    dist.init_process_group("gloo", address, timeout, SIZE, rank)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", recoup.RecoupWarning)
    while True:
        try:
            function, args, kwargs = pipe.recv()
        except EOFError:
            return
        faulthandler.dump_traceback_later(TIMEOUT_SECONDS)
        try:
            answer = None, function(*args, **kwargs)
        except BaseException:
            answer = traceback.format_exc(), None
        faulthandler.cancel_dump_traceback_later()
        pipe.send_bytes(pickle.dumps(answer))
