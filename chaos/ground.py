"""What a trial stands on: hosts, disks and clocks, as far as this machine lets it fault them."""

import contextlib
import shutil
import struct
import subprocess
from pathlib import Path

from chaos.network import OWN_ADDRESS, Network
from tests.harness.hosts import LOCAL

_ROOM = "size=50%"


class Ground:
    def __init__(self, folder, *, isolated):
        self._folder, self._disks = folder, []
        self.network = Network(5) if isolated else None
        self.address = OWN_ADDRESS if isolated else LOCAL.address
        hosts = self.network.hosts if isolated else 5 * [LOCAL]
        self.nodes, self.machines = hosts[:3], hosts[3:]
        self.has_clocks = bool(shutil.which("cc"))
        # These are the same hosts, for starting services.
        self.clocked = self._with_clocks() if self.has_clocks else self.machines

    def _with_clocks(self):
        source, library = Path(__file__).with_name("stepped_clock.c"), self._folder / "clock.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
        hosts = []
        for copy, host in enumerate(self.machines):
            (file := self._folder / f"clock{copy}").write_bytes(bytes(8))
            words = ("env", f"LD_PRELOAD={library}", f"CHAOS_CLOCK={file}")
            hosts.append(host._replace(prefix=(*host.prefix, *words)))
        return hosts

    def set_clock(self, copy, seconds):
        with (self._folder / f"clock{copy}").open("r+b") as file:
            file.write(struct.pack("q", seconds))

    def add_disk(self, path):
        """Only with mounts of the trial's own. It is in memory, so that it fills at once."""
        if self.network:
            path.mkdir(parents=True)
            subprocess.run(["mount", "-t", "tmpfs", "-o", _ROOM, "tmpfs", path], check=True)
            self._disks.append(path)

    @contextlib.contextmanager
    def full(self, disk):
        def resize(option):
            command = ["mount", "--options-mode", "ignore", "-o", f"remount,{option}", disk]
            return subprocess.run(command, capture_output=True).returncode == 0

        # It cannot be made smaller than its content, which is growing.
        spare = 0
        while not resize(f"size={shutil.disk_usage(disk).used + spare + 4096}"):
            spare = 2 * spare + 50_000
            assert spare < 10**9, f"{disk} cannot be resized"
        yield
        assert resize(_ROOM)

    def close(self):
        for disk in self._disks:
            subprocess.run(["umount", "--lazy", disk], check=True)
        if self.network:
            self.network.close()
