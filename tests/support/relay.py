"""A TCP relay on loopback that can misbehave, to stand between a client and a real server."""

import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress

DELAY_SECONDS = 0.25


class Relay(socketserver.ThreadingTCPServer):
    """`fault` is None, "stopped", "frozen", "slow", "dripping" or "rubbish"."""

    daemon_threads = True
    fault = None

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), Handler)
        self.target_port, self.port = target_port, self.server_address[1]


class Handler(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.target_port)) as target:
            for end in target, self.request:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pump, args=(target, self.request, self._answer), daemon=True).start()
            self._pump(self.request, target, self._ask)

    def _pump(self, source, sink, forward):
        with suppress(OSError):
            while (data := source.recv(65536)) and self.server.fault != "stopped":
                forward(sink, data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def _ask(self, target, data):
        while self.server.fault == "frozen":
            time.sleep(0.01)
        target.sendall(data)

    def _answer(self, client, data):
        if self.server.fault == "slow":
            time.sleep(DELAY_SECONDS)
        while data and self.server.fault == "dripping":
            client.sendall(data[:1])
            data = data[1:]
            time.sleep(0.05)
        if self.server.fault == "rubbish":
            client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\nConnection: close\r\n\r\n<html>")
            raise ConnectionError
        client.sendall(data)


@contextmanager
def relay_to(port):
    with Relay(port) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield relay
        finally:
            relay.fault = None
            relay.shutdown()
