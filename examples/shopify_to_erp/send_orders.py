"""Sends three signed orders for each of 50 customers: `python send_orders.py [URL]`.

The first order of customer 1007 has an article that the ERP does not know.
"""

import base64
import hmac
import json
import os
import sys
import uuid
from urllib.request import Request, urlopen

CUSTOMERS = range(1001, 1051)


def send(gateway: str, order: dict[str, object]) -> None:
    body = json.dumps(order).encode()
    signature = hmac.digest(os.environ["SHOPIFY_SECRET"].encode(), body, "sha256")
    headers = {
        "Content-Type": "application/json",
        "X-Shopify-Topic": "orders/create",
        "X-Shopify-Webhook-Id": str(uuid.uuid4()),
        "X-Shopify-Hmac-SHA256": base64.b64encode(signature).decode(),
    }
    urlopen(Request(f"{gateway}/hooks/shopify", body, headers), timeout=10).close()


if __name__ == "__main__":
    gateway = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8080"
    for number, customer in enumerate([*CUSTOMERS] * 3, 1):
        items = [{"sku": "SAMOVAR" if number == 7 else "MUG", "quantity": 1}]
        send(gateway, {"id": number, "customer": {"id": customer}, "line_items": items})
