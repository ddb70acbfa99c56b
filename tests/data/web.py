import contextlib
import dataclasses
import http.server
import json
import threading
import zlib


@dataclasses.dataclass
class Site:
    rows: list
    url: str = ""
    faults: list = dataclasses.field(default_factory=list)  # for the next requests: a status, "hang up" or "cut"
    has_etag: bool = True
    requests: list = dataclasses.field(default_factory=list)  # path, Authorization header, status

    @property
    def statuses(self):
        return [status for *_, status in self.requests]


@contextlib.contextmanager
def serving_rows(rows):
    """At any path."""
    site = Site(rows)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = "".join(json.dumps(row) + "\n" for row in site.rows).encode()
            tag = f'"{zlib.crc32(body)}"'
            status = site.faults.pop(0) if site.faults else 304 if self.headers["If-None-Match"] == tag else 200
            site.requests.append((self.path, self.headers["Authorization"], status))
            if status == "hang up":
                return
            self.send_response(200 if status == "cut" else status)
            self.send_header("Content-Length", str(len(body) * (status in (200, "cut"))))
            if site.has_etag:
                self.send_header("ETag", tag)
            self.end_headers()
            self.wfile.write({200: body, "cut": body.partition(b"\n")[0]}.get(status, b""))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        site.url = f"http://127.0.0.1:{server.server_port}/rows.jsonl"
        try:
            yield site
        finally:
            server.shutdown()
