"""A loopback proxy that holds each request back for a millisecond: `proxy PORT TARGET_PORT`."""

import socket
import sys
import time
from contextlib import suppress
from threading import Thread

DELAY = 0.001


def relay(source: socket.socket, sink: socket.socket, delay: float) -> None:
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 20):
            if delay:
                time.sleep(delay)
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def serve(port: int, target_port: int) -> None:
    with socket.create_server(("127.0.0.1", port)) as listener:
        print("Listening", flush=True)
        while True:
            near, _ = listener.accept()
            far = socket.create_connection(("127.0.0.1", target_port))
            Thread(target=relay, args=(near, far, DELAY), daemon=True).start()
            Thread(target=relay, args=(far, near, 0), daemon=True).start()


if __name__ == "__main__":
    serve(int(sys.argv[1]), int(sys.argv[2]))
