"""Says who a caller is, and hides from each what they may not see."""

from collections.abc import Collection
from enum import IntEnum
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from tidegate.basics.statuses import worst
from tidegate.model.stop_reasons import without_cause
from tidegate.replies import FlowStatus, RunDetail, RunStatus, TriggerDetail, TriggerStatus
from tidegate_gateway.projection import waits

T = TypeVar("T", bound=TriggerStatus)
R = TypeVar("R", bound=RunStatus)

# This stands in for an error's text, because that text can quote a body.
WITHHELD = "failed; the message is for operators only"


class Role(IntEnum):
    """Each may do all that those before it may."""

    READER = 0
    VIEWER = 1
    OPERATOR = 2
    ADMIN = 3


class Access(NamedTuple):
    role: Role
    name: str
    # The caller may see what can come from a body: payloads, labels, output, errors and state.
    private: bool
    # The caller may see only these flows, or every flow if this is None.
    flows: frozenset[str] | None = None
    # These two are set only if the caller came with a console session.
    session: str = ""
    csrf: str = ""
    # A reader may follow only these topics.
    topics: frozenset[str] = frozenset()

    @property
    def admin(self) -> bool:
        return self.role is Role.ADMIN

    @property
    def operates(self) -> bool:
        return self.role >= Role.OPERATOR

    def sees(self, flow: str) -> bool:
        return self.flows is None or flow in self.flows

    def among(self, flow: str | None) -> Collection[str] | None:
        """Returns the visible flows that a search for `flow` covers. None stands for all."""
        return self.flows if flow is None else [flow] if self.sees(flow) else []

    def flow(self, status: FlowStatus) -> FlowStatus:
        if self.admin:
            return status
        reason = status.reason if self.private else status.reason and without_cause(status.reason)
        return replace(status, definition=None, url=None, reason=reason)

    def run(self, status: R) -> R:
        if self.private:
            return status
        status = replace(status, error=status.error and WITHHELD)
        if isinstance(status, RunDetail):
            status.triggers = [replace(c, error=c.error and WITHHELD) for c in status.triggers]
            status.log = [replace(line, message=without_cause(line.message)) for line in status.log]
        return status

    def trigger(self, status: T) -> T | None:
        if self.private:
            return status
        status = replace(status, labels={})
        if isinstance(status, TriggerDetail) and self.role is Role.READER:
            status.acts, status.replays = [], []
        runs = [
            replace(
                run,
                last_error=run.last_error and WITHHELD,
                waiting_for=run.waiting_for and waits.without_reason(run.waiting_for),
            )
            for run in status.runs
            if self.sees(run.flow)
        ]
        if not runs:
            return status if self.flows is None else None
        status = replace(
            status,
            runs=runs,
            status=worst(run.status for run in runs),
            # The reason may come from a flow that this reader is not allowed to see.
            reason=status.reason if len(runs) == len(status.runs) else None,
            last_error=next((run.last_error for run in runs if run.last_error), None),
            waiting_for=next((run.waiting_for for run in runs if run.waiting_for), None),
        )
        if isinstance(status, TriggerDetail):
            status.result = status.first_result
        return status
