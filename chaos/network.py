"""Hosts in network namespaces of the trial's own, between which packets can be dropped."""

import contextlib
import os
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

from tests.harness.hosts import Host
from tests.harness.waiting import until

OWN_ADDRESS = "10.77.0.1"
_INSIDE = "CHAOS_IS_ISOLATED"
_UNSHARE = ("unshare", "--map-root-user", "--net", "--mount")
# No host has this hardware address, so what is sent to it vanishes without an error.
_NOWHERE = "02:00:00:00:00:99"


def isolate():
    """Starts this program anew with a network and mounts of its own. Returns why not, or None."""
    if os.environ.get(_INSIDE):
        return None
    trial = "ip link add one type veth peer two && ip link add hub type bridge && nsenter --version"
    try:
        subprocess.run([*_UNSHARE, "sh", "-c", trial], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        return getattr(error, "stderr", str(error)).strip()
    return os.execvpe(_UNSHARE[0], [*_UNSHARE, *sys.orig_argv], os.environ | {_INSIDE: "1"})


def _ip(words, host=None):
    subprocess.run([*(host.prefix if host else ()), "ip", *words.split()], check=True)


class Network:
    """It changes the interfaces around it, so it is made only after `isolate`."""

    def __init__(self, count):
        assert os.environ.get(_INSIDE)
        self._holders, self._cuts, self._changing = [], Counter(), threading.Lock()
        for words in ("link set lo up", "link add hub type bridge", "link set hub up"):
            _ip(words)
        _ip(f"address add {OWN_ADDRESS}/24 dev hub")
        self.hosts = [self._add(number) for number in range(2, count + 2)]

    def _add(self, number):
        # The namespace lasts as long as this process, which ends with the trial.
        holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        self._holders.append(holder)
        namespace = Path(f"/proc/{holder.pid}/ns/net")
        until(lambda: namespace.readlink() != Path("/proc/self/ns/net").readlink())
        host = Host(f"10.77.0.{number}", ("nsenter", f"--net={namespace}"))
        _ip(f"link add to{number} type veth peer eth0 netns {holder.pid}")
        _ip(f"link set to{number} master hub up")
        for words in (
            "link set lo up",
            f"address add {host.address}/24 dev eth0",
            "link set eth0 up",
        ):
            _ip(words, host)
        return host

    @contextlib.contextmanager
    def dropping(self, pairs):
        """Drops the packets from the first host of each pair to the second."""
        with self._changing:
            self._cuts.update(pairs)
            for source, sink in pairs:
                _ip(
                    f"neigh replace {sink.address} lladdr {_NOWHERE} nud permanent dev eth0", source
                )
        yield
        with self._changing:
            self._cuts.subtract(pairs)
            for source, sink in (pair for pair in pairs if not self._cuts[pair]):
                _ip(f"neigh del {sink.address} dev eth0", source)

    def close(self):
        for holder in self._holders:
            holder.communicate()
