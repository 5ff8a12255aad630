"""A web server on loopback that stands for the owner's chat, and can have an outage."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.harness import free_port, wait_for

TOKEN = "t0ken-of-the-target"


class Receiver:
    def __init__(self):
        self.port = free_port()
        self.url = f"json://127.0.0.1:{self.port}/{TOKEN}"
        self.status = 200
        self.requests = []  # (method, path, body), whatever the answer was
        self.messages = []
        self._server = None

    def up(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body, status = self.rfile.read(int(self.headers.get("Content-Length", 0))), receiver.status
                self.send_response(status)
                self.send_header("Content-Length", "2")
                self.end_headers()
                self.wfile.write(b"{}")
                if body and status == 200:
                    receiver.messages.append(json.loads(body))
                receiver.requests.append((self.command, self.path, body))

            do_GET = do_POST

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def down(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()
        self._server = None

    def lines(self):
        """Each alert's text, without its time."""
        return [
            line.partition(" ")[2] for message in self.messages for line in message["message"].splitlines()
        ]

    def await_line(self, text):
        return wait_for(
            lambda: [line for line in self.lines() if text in line], lambda: f"{text!r} in {self.lines()}"
        )


def write_targets(agent, **urls):
    path = agent.home / "etc/alerts.env"
    path.touch(0o600)
    path.write_text("".join(f"{name}={url}\n" for name, url in urls.items()))
    return path
