"""Keeps the mask that hides secrets in what steps print and raise."""

import os

from tidegate.project.definitions import Variable
from tidegate.project.secrets import Mask, Secrets
from tidegate.service import broker
from tidegate.service.settings import Settings


class Masks:
    def __init__(self, settings: Settings) -> None:
        self.secrets = Secrets(settings.project)
        own = {*broker.passwords(settings.nats), os.environ.get("TIDEGATE_ADMIN_TOKEN")}
        self._mask = Mask(frozenset(filter(None, own)))

    def covering(self, secrets: frozenset[Variable]) -> Mask:
        """The mask also hides Tidegate's own passwords, and secrets that have since changed."""
        known = self.secrets.values(secrets)
        if not known <= self._mask.values:
            self._mask = Mask(known | self._mask.values)
        return self._mask
