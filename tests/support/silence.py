"""A proxy on loopback whose connections can fall silent, as after a failover, while new ones work."""

import socket
import threading
from contextlib import suppress

from tests.support.servers import HOST


class SilencingProxy:
    def __init__(self, target_port):
        self._target = HOST, target_port
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = []
        self._silent = set()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception):
        _close([self._listener, *self._sockets])

    def in_front_of(self, url):
        return url.replace(f":{self._target[1]}", f":{self.port}")

    def silence(self):
        self._silent.update(self._sockets)

    def drop_silent(self):
        _close(self._silent)

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                try:
                    far = socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                self._sockets += near, far
                for each in near, far:
                    with suppress(OSError):  # The other end may be gone already.
                        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for ends in (near, far), (far, near):
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                if source not in self._silent:
                    sink.sendall(data)
        if source not in self._silent:
            _close([source, sink])


def _close(sockets):
    for each in [*sockets]:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
