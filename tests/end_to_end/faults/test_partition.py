import contextlib
import time

import httpx

from tests.harness.brokers import Cluster
from tests.harness.stack import flow
from tests.harness.waiting import until


def clients(node):
    return httpx.get(f"{node.monitor}/connz", trust_env=False).json()["num_connections"]


def has_a_leader(node):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{node.monitor}/healthz", trust_env=False).is_success


def test_services_leave_a_node_that_is_cut_off_from_its_peers(project, tmp_path):
    with contextlib.closing(Cluster(tmp_path, linked=True)) as cluster:
        stack, node = project(flow("orders")), cluster.nodes[0]
        until(lambda: all(map(has_a_leader, cluster.nodes)), 60)
        # Each service starts on this node, which tells it of the others.
        node.monitor, own = cluster.monitor, node.monitor
        stack.serve_all(node)
        node.monitor = own
        assert stack.settled(stack.send("orders"))["status"] == "SUCCESS"
        until(lambda: "node" not in stack.findings() and clients(node) == 5)
        with cluster.cut_off(node):
            began = time.monotonic()
            until(lambda: stack.http.get("/readyz").status_code == 503)
            until(lambda: not clients(node), 40)
            print(f"All had left after {time.monotonic() - began:.1f} s")
            trigger = until(lambda: stack.http.post("/hooks/orders").json().get("triggerId"), 40)
            until(lambda: stack.journal("commit", id=trigger), 40)
            print(f"A step ran after {time.monotonic() - began:.1f} s")
            until(lambda: "node n0 does not answer its cluster" in stack.findings())
        until(lambda: "node" not in stack.findings(), 60)
