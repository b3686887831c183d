"""The memory and CPU that a contender's processes use."""

import contextlib
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.footprint import pss_mib

# The first word that is in a process's command line gives its name.
_NAMES = {
    "nats-server": "broker",
    "tidegate_runner.worker": "workers",
    "projection": "projector",
    "serve gateway": "gateway",
    "serve runner": "runner",
    "serve scheduler": "scheduler",
    "serve queue": "queue",
}


def _by_name(processes, measure):
    used = Counter()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            command = " ".join(process.cmdline())
            name = next((name for word, name in _NAMES.items() if word in command), "others")
            used[name] += measure(process)
    return used


def cpu_seconds(processes):
    """By the name of Tidegate's process. One that has ended counts toward its parent."""
    return _by_name(processes, lambda process: sum(process.cpu_times()[:4]))


def memory_mib(processes):
    """PSS, by the name of Tidegate's process."""
    return _by_name(processes, lambda process: pss_mib([process]))


@contextlib.contextmanager
def memory_samples(processes):
    """Gives a list that gets the MiB of `processes()` twice a second, and when the block ends."""
    samples, done = [], threading.Event()

    def sample():
        ended = False
        while not ended:
            ended = done.wait(0.5)
            with contextlib.suppress(psutil.NoSuchProcess):
                samples.append(pss_mib(processes()))

    with ThreadPoolExecutor(1) as pool:
        sampling = pool.submit(sample)
        try:
            yield samples
        finally:
            done.set()
        sampling.result()
