"""Keeps the mask that hides secrets in what steps print and raise."""

import os

import structlog

from tidegate.project.definitions import Variable
from tidegate.project.secrets import Mask, Secrets
from tidegate.service import broker
from tidegate.service.process_log import printable
from tidegate.service.settings import Settings
from tidegate_runner.protocol import MAX_LINE, Printed


class Masks:
    def __init__(self, settings: Settings) -> None:
        self.secrets = Secrets(settings.project, settings.env_file)
        own = {*broker.passwords(settings.nats), os.environ.get("TIDEGATE_ADMIN_TOKEN")}
        self._mask = Mask(frozenset(filter(None, own)))

    def covering(self, secrets: frozenset[Variable]) -> Mask:
        """The mask also hides Tidegate's own passwords, and secrets that have since changed."""
        known = self.secrets.values(secrets)
        if not known <= self._mask.values:
            self._mask = Mask(known | self._mask.values)
        return self._mask

    def log_untied(self, secrets: frozenset[Variable], printed: Printed) -> None:
        """Puts output that belongs to no cycle into the process log."""
        structlog.get_logger().info(
            "step_output", text=printable(masked(printed, self.covering(secrets)))
        )


def masked(printed: Printed, mask: Mask) -> str:
    text = mask(printed.text)
    if printed.cut:
        # The cut may have gone through a secret, whose first part the mask cannot know.
        text = text[: max(len(text) - mask.longest, 0)] + " [cut]"
    return text[: 2 * MAX_LINE]
