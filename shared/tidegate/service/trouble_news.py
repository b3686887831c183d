"""Tells every other process of this one's troubles, and hears of theirs.

These are plain messages, which get through while the broker can store nothing.
"""

import asyncio
import time

import msgspec
from nats.aio.msg import Msg

from tidegate.model import subjects
from tidegate.service.write_errors import CANNOT_WRITE
from tidegate.store import signals, troubles
from tidegate.store.log import Log
from tidegate.store.troubles import Trouble

_EVERY_SECONDS = 0.5
_FORGOTTEN_AFTER = 2.0
_MOST_TOLD = 100
_decoder = msgspec.msgpack.Decoder(list[Trouble])


class TroubleNews:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._heard: dict[Trouble, float] = {}

    def current(self) -> list[Trouble]:
        """Returns the troubles of all processes. A failed disk comes first, as it causes others."""
        known = dict.fromkeys([*troubles.lasting(), *self._fresh()])
        return sorted(known, key=lambda trouble: trouble.what != CANNOT_WRITE)

    async def hear(self, message: Msg) -> None:
        told = _decoder.decode(message.data)
        self._heard = self._fresh() | dict.fromkeys(told, time.monotonic())
        if any(trouble.what == CANNOT_WRITE for trouble in told):
            # This makes `write_errors.watch` look up the cause before a write here has failed.
            self._log.unanswered.set()

    async def tell_forever(self) -> None:
        while True:
            await asyncio.sleep(_EVERY_SECONDS)
            if own := troubles.lasting()[:_MOST_TOLD]:
                await signals.send(self._log, subjects.TROUBLES, own)

    def _fresh(self) -> dict[Trouble, float]:
        lately = time.monotonic() - _FORGOTTEN_AFTER
        return {trouble: at for trouble, at in self._heard.items() if at > lately}
