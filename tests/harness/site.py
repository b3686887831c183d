"""Two of each service on a cluster."""

import itertools

from tests.harness.hosts import LOCAL
from tests.harness.stack import TIDEGATE, Api
from tests.harness.waiting import free_port, until

SERVICES = ("gateway", "scheduler", "runner", "queue")


class Site:
    def __init__(self, stack, cluster, hosts=2 * (LOCAL,), command=TIDEGATE):
        """Each host has one copy of every service, and a data folder."""
        self.stack, self.cluster, self.hosts, self._command = stack, cluster, hosts, command
        self.gateways = [stack, Api(free_port(), hosts[1].address)]
        self.processes = {}
        for name, copy in itertools.product(SERVICES, (0, 1)):
            self.start(name, copy)
        until(lambda: all(gateway.ready() for gateway in self.gateways), 90)
        stack.env["TIDEGATE_URL"] = stack.url
        stack.cli("apply")

    def start(self, name, copy):
        host = self.hosts[copy]
        own = ("--host", host.address, "--port", self.gateways[copy].port, "--data", f"data{copy}")
        command = [*host.prefix, *self._command]
        self.processes[name, copy] = self.stack.serve(name, self.cluster, *own, command=command)

    def restart_the_dead(self, but=()):
        """As a process manager would. Gives those that had ended, with their exit codes."""
        ended = {key: process.poll() for key, process in self.processes.items()}
        dead = {key: code for key, code in ended.items() if code is not None and key not in but}
        for key in dead:
            self.start(*key)
        return dead
