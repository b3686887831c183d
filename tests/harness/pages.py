"""Does what a page of the docs tells its reader to do.

After a code block's language, `file=NAME` and `append=NAME` save it. A `sh` block is run, and must
succeed unless it says `fails`. With `skip` it is not run, with `repeat` it runs until its output
fits, and with `background` it keeps running, in place of an earlier one that is the same. A `text`
block has lines that the command before it must print, in that order, with `...` for any text.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from tests.harness.waiting import free_port, listening, until

_BLOCK = re.compile(r"^```(\w+) ?([^\n]*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def fits(expected, output):
    lines = iter(output.splitlines())
    for wanted in expected.splitlines():
        pattern = re.escape(wanted).replace(re.escape("..."), ".*")
        if not any(re.fullmatch(re.sub(r"(\\ )+", " *", pattern), line) for line in lines):
            return False
    return True


class Reader:
    def __init__(self, folder):
        self.folder = folder
        self.ports = {"8080": str(free_port()), "9090": str(free_port())}
        self.env = {
            k: v for k, v in os.environ.items() if "TIDEGATE_" not in k or "NATS_SERVER" in k
        }
        self.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{self.env['PATH']}"
        # Other tests' installations must not be found, since a command may look for the only one.
        self.env |= {"TIDEGATE_PORT": self.ports["8080"], "XDG_CACHE_HOME": str(folder / ".cache")}
        self.running = {}

    def follow(self, page):
        text = re.sub(r"8080|9090", lambda port: self.ports[port[0]], page)
        # A made-up host must not be called.
        text = text.replace("https://partner.example.com", f"http://127.0.0.1:{free_port()}")
        blocks = _BLOCK.findall(text)
        for (language, how, code), following in zip(blocks, [*blocks[1:], None], strict=True):
            expected = following[2] if following and following[0] == "text" else ""
            verb, _, name = how.partition("=")
            if verb in ("file", "append"):
                (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_text(f"{path.read_text()}\n{code}" if verb == "append" else code)
            elif verb == "background":
                self._start(code, expected)
            elif language == "sh" and verb != "skip":
                self._run(code, expected, verb)
            else:
                assert language == "text" or verb == "skip", f"nothing is done with:\n{code}"

    def _run(self, code, expected, verb):
        def attempt():
            done = subprocess.run(
                ["bash", "-ec", code],
                cwd=self.folder,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=60,
            )
            print(f"$ {code}{done.stdout}")
            return (done.returncode != 0) == (verb == "fails") and fits(expected, done.stdout)

        until(attempt, 40 if verb == "repeat" else 0, f"{code}to print:\n{expected}")

    def _start(self, code, expected):
        self._stop(code)
        log = self.folder / f".output-{len(list(self.folder.glob('.output-*')))}"
        *before, last = code.splitlines()
        with log.open("w") as output:
            self.running[code] = subprocess.Popen(
                ["bash", "-ec", "\n".join([*before, f"exec {last}"])],
                cwd=self.folder,
                env=self.env,
                stdout=output,
                stderr=output,
            )
        if "tidegate up" in last:
            until(lambda: "Ctrl-C stops it" in log.read_text(), 60, code)
        elif not expected:
            until(lambda: listening(int(self.ports["9090"])), what=code)
        until(lambda: fits(expected, log.read_text()), 40, code)

    def _stop(self, code):
        if process := self.running.pop(code, None):
            process.send_signal(signal.SIGINT)
            process.wait(40)

    def close(self):
        for process in self.running.values():
            process.kill()
            process.wait()
        for log in sorted(self.folder.glob(".output-*")):
            with contextlib.suppress(OSError):
                print(log.read_text())
