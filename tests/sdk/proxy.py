"""A forward proxy that reaches nothing but 127.0.0.1."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        data = self.request.recv(1 << 16)
        method, target, _ = data.decode("latin-1").split(" ", 2)
        url = urlsplit(f"//{target}" if method == "CONNECT" else target)
        self.server.connections += 1
        if self.server.refusal or url.hostname != "127.0.0.1":
            self.request.sendall(b"HTTP/1.1 %d No\r\ncontent-length: 0\r\n\r\n" % (self.server.refusal or 403))
            return
        origin = f" http://{url.netloc}/".encode()
        with socket.create_connection(("127.0.0.1", url.port)) as upstream, suppress(ConnectionError):
            if method == "CONNECT":
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                upstream.sendall(data.replace(origin, b" /", 1))
            other = {self.request: upstream, upstream: self.request}
            while (ready := select.select(list(other), [], [], 60)[0]) and (data := ready[0].recv(1 << 16)):
                other[ready[0]].sendall(data.replace(origin, b" /", 1))


class _Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64
    connections = 0
    refusal = None  # A status with which to answer everything.

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_address[1]}"


@contextmanager
def running_proxy():
    with _Proxy(("127.0.0.1", 0), _Relay) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
