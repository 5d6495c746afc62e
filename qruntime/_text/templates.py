"""Render a chat template, which is a stranger's program, within limits on time, memory and size.

transformers' sandbox keeps a template from the system, but not from looping or from filling the memory, and one step
such as `9 ** 9 ** 9` cannot be interrupted. So it runs in one long-lived process, which is watched and can be killed.
"""

import atexit
import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

MAX_SECONDS = 3.0
"""Of processor time, so that a busy machine refuses no template."""
MAX_BYTES = 512 << 20
MAX_ADDED_CHARACTERS = 1_000_000
"""Beyond four times the size of its input."""
_SECONDS_BETWEEN_LOOKS = 0.01


class TemplateError(ValueError):
    """A chat template fails, or refuses the messages."""


class TemplateLimitError(TemplateError):
    """A chat template went past a limit."""


class _Worker:
    def __init__(self) -> None:
        import psutil

        command = [sys.executable, "-P", str(Path(__file__).with_name("template_worker.py"))]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = psutil.Popen(command, env=environment, **pipes)
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._family: list[Any] = []
        """Empty until it is ready. On Windows, a virtual environment's Python starts the real one as its child."""
        self._idle_bytes = 0
        threading.Thread(target=self._listen, name="qruntime-templates", daemon=True).start()

    def _listen(self) -> None:
        """A thread, since Windows cannot wait on a pipe with a timeout."""
        with self._process.stdout as lines:
            for line in lines:
                self._replies.put(line)
        self._replies.put(b"")

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def _usage(self) -> tuple[float, int]:
        """Seconds of processor time, and resident bytes."""
        seconds = sum(sum(process.cpu_times()[:2]) for process in self._family)
        return seconds, sum(process.memory_info().rss for process in self._family)

    def _wait(self, seconds_before: float) -> bytes:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._replies.get(timeout=_SECONDS_BETWEEN_LOOKS)
            seconds, size = self._usage()
            if seconds - seconds_before > MAX_SECONDS:
                raise TemplateLimitError(f"the chat template did not end within its limit of {MAX_SECONDS:g} seconds")
            if size - self._idle_bytes > MAX_BYTES:
                raise TemplateLimitError(f"the chat template went past its limit of {MAX_BYTES >> 20} MiB of memory")

    def ask(self, request: dict[str, Any]) -> dict[str, str]:
        import psutil

        if not self._family:
            if not self._replies.get():
                raise RuntimeError(f"{sys.executable} could not import transformers to render a chat template")
            self._family = [self._process, *self._process.children(recursive=True)]
            self._idle_bytes = self._usage()[1]
        line, reply = json.dumps(request).encode() + b"\n", b""
        with contextlib.suppress(psutil.NoSuchProcess, BrokenPipeError):
            seconds = self._usage()[0]
            self._process.stdin.write(line)
            self._process.stdin.flush()
            reply = self._wait(seconds)
        if not reply:
            raise TemplateLimitError("the chat template crashed the process that rendered it")
        answer: dict[str, str] = json.loads(reply)
        return answer

    def kill(self) -> None:
        import psutil

        for process in (*self._family, self._process):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        self._process.wait()


_lock = threading.RLock()
_workers: dict[int, _Worker] = {}
"""By the id of the process that started it, since a forked child must not share its parent's."""


def start_worker() -> _Worker:
    """Returns at once. The process needs about a second, so call this before other slow work."""
    with _lock:
        if (worker := _workers.get(os.getpid())) is None or not worker.is_alive:
            worker = _workers[os.getpid()] = _Worker()
        return worker


@atexit.register
def _stop_worker() -> None:
    if worker := _workers.pop(os.getpid(), None):
        worker.kill()


def render(template: str, messages: list[dict[str, Any]], **variables: Any) -> str:
    """What transformers renders. Any thread may call this; they take turns. All values must be JSON's."""
    size = len(json.dumps([messages, variables], ensure_ascii=False))
    arguments = {**variables, "conversations": [messages], "chat_template": template}
    with _lock:
        try:
            reply = start_worker().ask({"arguments": arguments, "max_characters": 4 * size + MAX_ADDED_CHARACTERS})
        except BaseException:  # After Ctrl-C too, or the next request would get this one's reply.
            _stop_worker()
            raise
    if "limit" in reply:
        raise TemplateLimitError(f"the chat template {reply['limit']}")
    if "error" in reply:
        raise TemplateError(f"the chat template failed: {reply['error']}")
    return reply["text"]
