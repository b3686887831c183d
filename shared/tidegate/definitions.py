"""What a project defines. The file spells these fields in snake_case, JSON in camelCase."""

import hashlib
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tidegate import times, units

Duration = Annotated[
    str, Meta(description='a duration is written like "90s"', extra={"check": units.seconds})
]
Time = Annotated[str, Meta(extra={"check": times.parse})]
VariableType = Literal["text", "number", "boolean", "json", "file", "secret"]


class Record(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """Stored as JSON. A default is left out, so changing one changes what old events mean."""


class Variable(Record, frozen=True):
    type: VariableType = "text"
    default: Any = None
    public: bool = False
    required: bool = False
    env: str | None = None
    file: str | None = None
    description: str | None = None


class Http(Record, frozen=True):
    url: str
    method: str = "POST"
    headers: dict[str, str] = {}
    body: Any = None
    timeout: Duration = "30s"
    allow_private: bool = False
    allow_hosts: list[str] = []


class Step(Record, frozen=True):
    python: str | None = None
    command: list[str] | None = None
    http: Http | None = None
    flow: str | None = None
    # These two go with `flow`.
    variables: dict[str, Any] = {}
    wait: bool = False

    @property
    def label(self) -> str:
        """Names the step in logs and errors, before any value is filled in."""
        if self.command:
            return self.command[0]
        return self.python or (f"flow {self.flow}" if self.flow else "http")


STEP_KINDS = ("python", "command", "http", "flow")


class UrlTrigger(Record, frozen=True):
    id: str | None = None
    token: str | None = None
    public: bool = False
    mode: Literal["json", "redirect", "off"] = "json"
    success_url: str | None = None
    error_url: str | None = None
    mapping: dict[str, str] | None = None
    when_busy: Literal["reject", "queue"] | None = None
    # Empty means GET and POST.
    methods: list[str] = []
    max_body: int | str = "32MiB"

    @property
    def queues_when_busy(self) -> bool:
        # A browser's user cannot be told to try again later.
        return self.when_busy == "queue" if self.when_busy else self.mode == "redirect"


class Flow(Record, frozen=True):
    steps: list[Step]
    description: str | None = None
    webhook: str | None = None
    variables: dict[str, Variable] = {}
    secrets: list[str] = []
    auto_commit: bool = False
    max_runtime: Duration = "30m"
    mapping: dict[str, str] = {}
    url_trigger: UrlTrigger | None = None
    initial_last_runtime: Time | None = None


class Webhook(Record, frozen=True):
    description: str | None = None
    path: str | None = None
    token: str | None = None
    public: bool = False
    max_body: int | str = "32MiB"


class Project(Record, frozen=True):
    timezone: str = "UTC"
    variables: dict[str, Variable] = {}
    webhooks: dict[str, Webhook] = {}
    flows: dict[str, Flow] = {}


def digest(definition: Record | str | None) -> str | None:
    """Tells whether two definitions are the same without keeping both."""
    if definition is None:
        return None
    return hashlib.sha256(msgspec.json.encode(definition, order="sorted")).hexdigest()[:20]
