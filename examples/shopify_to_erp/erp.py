"""Stands in for an ERP that is slow and knows only some articles: `python erp.py [PORT]`."""

import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ARTICLES = {"MUG", "TEAPOT"}
SECONDS_PER_ORDER = 0.5


class Orders(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        order = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        time.sleep(SECONDS_PER_ORDER)
        unknown = [item["sku"] for item in order["line_items"] if item["sku"] not in ARTICLES]
        verdict = f"unknown article {unknown[0]}" if unknown else "booked"
        sys.stdout.write(f"customer {order['customer']['id']}, order {order['id']}: {verdict}\n")
        sys.stdout.flush()
        self.send_response(422 if unknown else 201)
        self.send_header("Content-Length", str(len(verdict.encode())))
        self.end_headers()
        self.wfile.write(verdict.encode())

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Each order has printed its own line."""


class Erp(ThreadingHTTPServer):
    # By default only five connections can wait to be accepted.
    request_queue_size = 256


if __name__ == "__main__":
    Erp(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 9090), Orders).serve_forever()
