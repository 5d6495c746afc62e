"""The socket, the HTTP thread, and a clean shutdown."""

import os
import socket
import threading

import uvicorn

from qruntime._server.app import Api
from qruntime._server.gate import Gate, is_loopback
from qruntime._server.worker import GRACE_SECONDS

# Longer than clients and proxies keep an idle connection, or one might send a request just as the server closes it.
_IDLE_SECONDS = 120


def bind(host: str, port: int, api_key: str | None) -> socket.socket:
    """It does not listen yet. So a port that is taken is found before the model loads, and no client waits for that."""
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        if api_key is None and not is_loopback(str(address[0])):
            raise ValueError(f"other machines could reach {address[0]}, so listening there needs --api-key")
        listener = socket.socket(family, kind, protocol)
        if os.name == "posix":  # On Windows, this would allow taking a port that is in use.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return listener


class Server:
    def __init__(self, api: Api, listener: socket.socket, api_key: str | None) -> None:
        self._worker, self._listener = api.worker, listener
        listener.listen()
        host, port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        config = uvicorn.Config(
            Gate(api.app(), api_key),
            lifespan="off",
            ws="none",
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS + 2,
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
        )
        self._http = uvicorn.Server(config)

    def run(self) -> None:
        """Until `stop`. The model runs on the calling thread, since another would start a second OpenMP team."""
        thread = threading.Thread(target=self._http.run, args=([self._listener],), name="qruntime-http", daemon=True)
        thread.start()
        try:
            self._worker.run(thread.is_alive)
        finally:
            self.stop()
            thread.join()

    def stop(self) -> None:
        """Any thread, or a signal handler, may call this."""
        self._http.should_exit = True
        self._worker.stop()
