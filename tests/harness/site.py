"""Two of each service on a cluster."""

import itertools

from tests.harness.stack import Api
from tests.harness.waiting import free_port, until

SERVICES = ("gateway", "scheduler", "runner", "queue")


class Site:
    def __init__(self, stack, cluster):
        self.stack, self.cluster = stack, cluster
        self.gateways = [stack, Api(free_port())]
        self.processes = {}
        for name, copy in itertools.product(SERVICES, (0, 1)):
            self.start(name, copy)
        until(lambda: all(gateway.ready() for gateway in self.gateways), 90)
        stack.env["TIDEGATE_URL"] = stack.url
        stack.cli("apply")

    def start(self, name, copy):
        own = ("--port", self.gateways[copy].port, "--data", f"data{copy}")
        self.processes[name, copy] = self.stack.serve(name, self.cluster, *own)

    def restart_the_dead(self):
        """As a process manager would. A runner that was frozen for too long ends itself."""
        for key, process in self.processes.items():
            if process.poll() is not None:
                self.start(*key)
