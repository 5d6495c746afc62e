"""Start `qruntime serve` or llama-server on loopback, for the benchmarks that go through the `openai` client."""

import contextlib
import socket
import subprocess
import sys
import time
from collections.abc import Iterator

import openai
import torch

SERVE = (sys.executable, "-m", "qruntime", "serve")


@contextlib.contextmanager
def running(*command: object) -> Iterator[tuple[openai.OpenAI, str]]:
    """Gives a client and the model's name, once the server has answered a first request. It has torch's threads."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    words = [str(word) for word in (*command, "--port", port, "--threads", torch.get_num_threads())]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    quiet = subprocess.DEVNULL
    with subprocess.Popen(words, stdout=quiet, stderr=quiet) as server, contextlib.ExitStack() as stack:
        stack.callback(server.terminate)
        while server.poll() is None:
            with contextlib.suppress(openai.APIConnectionError, openai.InternalServerError):  # It is still loading.
                name = client.models.list().data[0].id
                client.completions.create(model=name, prompt="Hello", max_tokens=2)
                break
            time.sleep(0.2)
        else:
            raise RuntimeError(f"this did not start: {' '.join(words)}")
        yield client, name
