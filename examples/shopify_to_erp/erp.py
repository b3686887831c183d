"""Stands in for a chat and a slow ERP that knows only some articles: `python erp.py [PORT]`."""

import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

ARTICLES = {"MUG", "TEAPOT"}
SECONDS_PER_ORDER = 0.5

# An answer has a status, a body, and a line to print.
Answer = tuple[int, dict[str, str], str]


def save_customer(customer: Any) -> Answer:
    return 200, {"id": f"C-{customer['id']}"}, f"customer C-{customer['id']}: saved"


def book_order(order: Any) -> Answer:
    time.sleep(SECONDS_PER_ORDER)
    what = f"customer {order['customer']}, order {order['reference']}"
    if unknown := [item["sku"] for item in order["items"] if item["sku"] not in ARTICLES]:
        error = f"unknown article {unknown[0]}"
        return 422, {"error": error}, f"{what}: {error}"
    return 201, {"number": f"SO-{order['reference']}"}, f"{what}: booked"


def post_notice(notice: Any) -> Answer:
    return 200, {}, f"chat: {notice['text']}"


ROUTES = {"/customers": save_customer, "/orders": book_order, "/notices": post_notice}


class Requests(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        sent = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, reply, line = ROUTES[self.path](sent)
        sys.stdout.write(f"{line}\n")
        sys.stdout.flush()
        body = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Each request has printed its own line."""


class Erp(ThreadingHTTPServer):
    # By default only five connections can wait to be accepted.
    request_queue_size = 256


if __name__ == "__main__":
    Erp(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 9090), Requests).serve_forever()
