"""The thread that computes, and how the HTTP thread hands it work and hears of the results."""

import asyncio
import concurrent.futures
import contextlib
import functools
import queue
import time
from collections.abc import Callable
from typing import TypeVar

from qruntime._engine.engine import Engine
from qruntime._generation import Answer
from qruntime._server.errors import ApiError

GRACE_SECONDS = 3
"""For the requests that are running when the server is told to stop."""

T = TypeVar("T")


class Job:
    """The answers to one request. The worker only appends to them, so the HTTP thread reads them with no lock."""

    def __init__(self, answers: list[Answer]) -> None:
        self.answers, self.news, self.loop = answers, asyncio.Event(), asyncio.get_running_loop()

    def progress(self) -> int:
        return sum([len(answer.pieces) + answer.is_complete for answer in self.answers])

    def cancel(self) -> None:
        for answer in self.answers:
            answer.request.is_cancelled = True


def _stopping() -> ApiError:
    return ApiError("the server is shutting down", 503)


def _wake(jobs: list[Job]) -> None:
    for job in jobs:
        job.news.set()


class Worker:
    def __init__(self, engine: Engine | None, on_finish: Callable[[Job], None]) -> None:
        """An encoder has no engine, and takes only calls."""
        self._engine, self._on_finish = engine, on_finish
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._progress: dict[Job, int] = {}
        self._deadline: float | None = None
        if engine is not None:
            engine.after_step = self._after_step

    def submit(self, job: Job) -> None:
        self._post(functools.partial(self._start, job))

    async def call(self, function: Callable[[], T]) -> T:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

        self._post(run)
        return await asyncio.wrap_future(future)

    def _post(self, task: Callable[[], None]) -> None:
        if self._is_past_deadline():
            raise _stopping()
        self._inbox.put(task)

    def stop(self) -> None:
        """Requests that outlast the grace are ended with an error. A signal handler may call this."""
        self._deadline = self._deadline or time.monotonic() + GRACE_SECONDS

    def run(self, is_serving: Callable[[], bool]) -> None:
        while is_serving():
            if self._engine is not None and self._engine.is_busy:
                self._engine.step()
            else:
                with contextlib.suppress(queue.Empty):
                    self._inbox.get(timeout=0.1)()
            if self._engine is not None:
                self._after_step()

    def _is_past_deadline(self) -> bool:
        return self._deadline is not None and time.monotonic() > self._deadline

    def _start(self, job: Job) -> None:
        assert self._engine is not None
        self._progress[job] = 0
        for answer in job.answers:
            self._engine.submit(answer.request)

    def _after_step(self) -> None:
        """All jobs with news are woken at once, since the HTTP thread takes a core from the kernels each time."""
        while not self._inbox.empty():
            self._inbox.get()()
        if self._is_past_deadline():
            for answer in (answer for job in self._progress for answer in job.answers):
                answer.request.finish("error", _stopping())
        woken = [job for job, known in self._progress.items() if job.progress() != known]
        for job in woken:
            self._progress[job] = job.progress()
            if all(answer.is_complete for answer in job.answers):
                del self._progress[job]
                self._on_finish(job)
        if woken:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                woken[0].loop.call_soon_threadsafe(_wake, woken)
