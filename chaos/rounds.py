"""Puts faults on the site in rounds. Those of one round overlap, and work must resume after it."""

import itertools
import threading
import time
from asyncio import gather, wait_for
from concurrent.futures import ThreadPoolExecutor

from chaos import faults
from chaos.checker import UNRECORDED_SECONDS
from chaos.evidence import Fault
from tests.harness.brokers import on_broker
from tests.harness.waiting import until
from tidegate.store import streams

# Longer than a runner's lease, so that another one takes over.
_LONG_SECONDS = 14
_LATEST_START = 0.6


class Rounds:
    def __init__(self, site, ground, notes, dice, say):
        self._site, self._ground, self._notes, self._dice, self._say = (
            site,
            ground,
            notes,
            dice,
            say,
        )
        self._weights = faults.possible(ground)
        # Every kind comes once before the dice choose.
        self._due = list(self._weights)
        self._in_use, self._restarting = set(), threading.Lock()
        self.suffered = []

    def run(self, count, until_time):
        """With None as the count, each kind comes once."""
        while time.time() < until_time and (
            self._due if count is None else len(self.suffered) < count
        ):
            left = len(self._due) if count is None else count - len(self.suffered)
            self._round(self._plan(min(self._dice.randint(2, 5), left)))

    def _plan(self, size):
        planned, dice = [], self._dice
        chosen = self._due[:size] or dice.choices(
            [*self._weights], self._weights.values(), k=2 * size
        )
        for kind in chosen:
            fault = kind(self._site, self._ground, dice)
            if len(planned) < size and not any(
                fault.needs & other.needs for _, other, *_ in planned
            ):
                is_long = not self._due and dice.random() < 0.015
                seconds = _LONG_SECONDS if is_long else dice.uniform(_LATEST_START, 2)
                planned.append((kind, fault, dice.uniform(0, _LATEST_START), seconds))
        self._due = [kind for kind in self._due if all(kind is not one[0] for one in planned)]
        return planned

    def _suffer(self, kind, fault, delay, seconds):
        time.sleep(delay)
        with self._restarting:
            self._in_use |= fault.needs
        began = time.time()
        with fault.lasting():
            time.sleep(seconds)
        with self._restarting:
            self._in_use -= fault.needs
        return f"{kind.__name__} ({fault.target}) for {seconds:.1f} s", fault.cuts_cycles, began

    def _recover(self):
        def all_healthy():
            return all(map(faults.is_healthy, self._site.cluster.nodes))

        self._notes.until_all_work()
        resumed = time.time()
        # Until then, losing another node could leave no majority that has the log.
        until(all_healthy, 600)
        return resumed

    def _until_the_broker_answers(self):
        """Promise 5 does not count the time that the nodes take to elect their leaders."""

        async def ask(js):
            found = await wait_for(gather(*map(js.stream_info, streams.ALL)), 1)
            return all(stream.cluster.leader for stream in found)

        def attempt():
            began = time.time()
            return on_broker(self._site.cluster.url, ask) and began

        return faults.patiently(attempt)

    def _round(self, planned):
        # With no calm between rounds, a fault would explain any repeat.
        time.sleep(2 * UNRECORDED_SECONDS)
        with ThreadPoolExecutor(len(planned) + 1) as pool:
            suffered = self._managing([pool.submit(self._suffer, *one) for one in planned])
            ended = time.time()
            jobs = [pool.submit(self._recover), pool.submit(self._until_the_broker_answers)]
            resumed, answered = self._managing(jobs)
        hit_a_node = any(fault.needs & set(self._site.cluster.nodes) for _, fault, *_ in planned)
        cured = min(answered, resumed) if hit_a_node else ended
        numbers = itertools.count(len(self.suffered) + 1)
        self.suffered += [Fault(*one, cured, resumed) for one in suffered]
        self._say(*(f"{next(numbers)}. {one[0]}" for one in suffered), sep="\n")
        self._say(f"   {time.strftime('%X')} all at work after {resumed - ended:.1f} s", end="")
        self._say(f", of which {cured - ended:.1f} s were without a broker")

    def _managing(self, jobs):
        """Waits for the jobs, and meanwhile restarts services as a process manager would."""
        while not all(job.done() for job in jobs):
            time.sleep(0.05)
            with self._restarting:
                for (name, copy), code in self._site.restart_the_dead(self._in_use).items():
                    self._say(f"   {name} {copy} has ended with code {code}, and is restarted")
        return [job.result() for job in jobs]
