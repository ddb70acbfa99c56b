import contextlib
import http.server
import json
import socket
import threading
import time


@contextlib.contextmanager
def serving(answer):
    """`answer(request, headers)` gives the body, or a status, a body and any headers. Yields the address.

    The request's path is among its headers, as `Path`.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.headers["Path"] = self.path
            reply = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.headers)
            status, body, *headers = reply if isinstance(reply, tuple) else (200, reply)
            with contextlib.suppress(OSError):
                self.send_response(status)
                for name, value in {"Content-Type": "application/json", **dict(*headers)}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size, block_on_close = 256, False

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def failing():
    """Yields an address, a request's `model` and a timeout for a refusal, and then for each of seven outages."""

    def answer(request, _):
        if request["model"] == "drop":
            raise ConnectionAbortedError  # the server then closes the connection
        return time.sleep(1) if request["model"] == "slow" else (request["model"], b"")

    with serving(answer) as url, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        away = f"http://127.0.0.1:{closed.getsockname()[1]}"
        yield [*([url, x, 30] for x in (400, 408, 500, 503, 529, "drop")), [url, "slow", 0.2], [away, 200, 30]]
