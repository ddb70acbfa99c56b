import contextlib
import http.server
import json
import threading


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
