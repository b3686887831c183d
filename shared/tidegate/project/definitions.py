"""Defines what a project can hold. The file spells fields in snake_case, JSON in camelCase."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field
from propcache import cached_property

from tidegate.basics import times, units

Duration = Annotated[
    str, Meta(description='a duration is written like "90s"', extra={"check": units.seconds})
]
Time = Annotated[str, Meta(extra={"check": times.parse})]
Count = Annotated[int, Meta(ge=0, le=10**12)]
Rate = Annotated[int, Meta(ge=1, le=10**6)]
HttpStatus = Annotated[int, Meta(ge=200, le=599)]
Scheme = Literal[
    "github",
    "stripe",
    "shopify",
    "slack",
    "standard",
    "gitlab",
    "twilio",
    "woocommerce",
    "graph",
    "meta",
    "zoom",
    "hmac",
]
# Stripe retries for three days, and the schedule that Standard Webhooks suggests for 76 hours.
_RETRY_FOR_DAYS = {"stripe": 4, "standard": 4}
MAX_BATCH = 10_000
METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")
# Acts that are done with the admin token have this in place of a user's name.
ADMIN = "admin"
# The values of several selectors together make one key.
Selectors = str | list[str]
OnError = Literal["stop", "park", "hold"]
VariableType = Literal["text", "number", "boolean", "json", "file", "secret"]


def listed(given: str | list[str] | bool | None) -> tuple[str, ...]:
    """Returns the texts of a key that takes one text or a list of them."""
    return (given,) if isinstance(given, str) else tuple(given) if isinstance(given, list) else ()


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


class Auth(Record, frozen=True):
    """`user` selects Basic authentication, and `token_url` selects OAuth client credentials."""

    user: str | None = None
    password: str | None = None
    token_url: str | None = None
    client_id: str | None = None
    client_secret: str | None = None
    scope: str | None = None


class Http(Record, frozen=True):
    url: str
    method: str = "POST"
    headers: dict[str, str] = {}
    body: Any = None
    timeout: Duration = "30s"
    allow_private: bool = False
    allow_hosts: list[str] = []
    ok: list[HttpStatus] = []
    retry_on: list[HttpStatus] = []
    auth: Auth | None = None
    # A list lets the old and the new secret both sign during a rotation.
    sign: str | list[str] | None = None


class Respond(Record, frozen=True):
    status: HttpStatus = 200
    headers: dict[str, str] = {}
    body: Any = None


class Emit(Record, frozen=True):
    topic: str
    # By default it is the trigger's own.
    body: Any = "${trigger.json}"
    id: str | None = None


class WaitFor(Record, frozen=True):
    # A source whose `key` is a list needs a value for each of its selectors.
    key: str | list[str]
    # This is a duration or a time, as `sleep` takes them.
    timeout: str
    lookback: Duration | None = None
    webhook: str | None = None
    topic: str | None = None

    @property
    def source(self) -> str:
        return self.webhook or self.topic or ""


class Step(Record, frozen=True):
    name: str | None = None
    python: str | None = None
    command: list[str] | None = None
    http: Http | None = None
    respond: Respond | None = None
    flow: str | None = None
    # `variables` and `wait` are allowed only in a step that starts another flow.
    variables: dict[str, Any] = {}
    wait: bool = False
    emit: Emit | None = None
    sleep: str | None = None
    wait_for: WaitFor | None = None
    args: dict[str, Any] = {}
    once: bool | None = None
    if_: str | None = field(default=None, name="if")
    unless: str | None = None

    @property
    def action(self) -> str:
        """Says what the step does, before any value is filled in."""
        if self.http:
            return f"{self.http.method.upper()} {self.http.url}"
        if self.wait_for:
            return f"wait_for {self.wait_for.source}"
        if self.emit:
            return f"emit {self.emit.topic}"
        if self.command:
            return self.command[0]
        if self.sleep:
            return f"sleep {self.sleep}"
        return self.python or (f"flow {self.flow}" if self.flow else "respond")

    @property
    def label(self) -> str:
        """Names the step in errors and run events, which must not give a URL away."""
        return self.name or ("http" if self.http else self.action)

    @property
    def only_reads(self) -> bool:
        """Such a step is better repeated than recalled without its reply's body."""
        return bool(self.http and self.http.method.upper() in ("GET", "HEAD") and not self.once)

    @property
    def is_pause(self) -> bool:
        return self.sleep is not None or self.wait_for is not None


STEP_KINDS = ("python", "command", "http", "flow", "respond", "emit", "sleep", "wait_for")


class UrlTrigger(Record, frozen=True):
    id: str | None = None
    token: str | None = None
    public: bool = False
    mode: Literal["json", "redirect", "off"] = "json"
    success_url: str | None = None
    error_url: str | None = None
    mapping: dict[str, str] | None = None
    when_busy: Literal["reject", "queue"] | None = None
    # An empty list allows GET and POST.
    methods: list[str] = []
    max_body: int | str = "32MiB"

    @property
    def queues_when_busy(self) -> bool:
        # A browser's user cannot be told to try again later.
        return self.when_busy == "queue" if self.when_busy else self.mode == "redirect"


class Schedule(Record, frozen=True):
    every: Duration | None = None
    times: str | None = None
    cron: str | None = None
    timezone: str | None = None
    skip_hours: list[Annotated[int, Meta(ge=0, le=23)]] = []
    skip_days: list[str] = []
    next_run: Time | None = None
    missed: Literal["once", "skip", "all"] = "once"


class Retry(Record, frozen=True):
    """If neither `attempts` nor `for` is set, a trigger gets five attempts."""

    attempts: Annotated[int, Meta(ge=1, le=10**6)] | None = None
    for_: Duration | None = field(default=None, name="for")
    delay: Duration = "1s"
    max_delay: Duration = "5m"


class Debounce(Record, frozen=True):
    quiet: Duration
    max_wait: Duration | None = None


class Batch(Record, frozen=True):
    size: Annotated[int, Meta(ge=1, le=MAX_BATCH)]
    max_wait: Duration | None = None
    quiet: Duration | None = None


def longest_wait(gathering: Debounce | Batch) -> float:
    """Returns the seconds after which a key's oldest trigger waits for no further one."""
    if gathering.max_wait:
        return units.seconds(gathering.max_wait)
    return 10 * units.seconds(gathering.quiet) if gathering.quiet else 1


def awaits(gathering: Debounce | Batch) -> str:
    """Says in words what a key's deliveries wait for."""
    ends = [f"a batch of {gathering.size:,}"] if isinstance(gathering, Batch) else []
    ends += [f"{gathering.quiet} without a newer trigger of the key"] if gathering.quiet else []
    longest = gathering.max_wait or ("ten times that" if gathering.quiet else "1s")
    return f"{' or '.join(ends)}, at most {longest}"


class Flow(Record, frozen=True):
    steps: list[Step]
    description: str | None = None
    webhook: str | None = None
    variables: dict[str, Variable] = {}
    secrets: list[str] = []
    auto_commit: bool = False
    max_runtime: Duration | None = None
    mapping: dict[str, str] = {}
    url_trigger: UrlTrigger | None = None
    initial_last_runtime: Time | None = None
    schedule: Schedule | None = None
    max_cycles: Annotated[int, Meta(ge=1, le=1000)] = 1
    max_errors: Annotated[int, Meta(ge=1, le=1000)] = 3
    plus: bool = False
    retry: Retry | None = None
    on_error: OnError | None = None
    on_failure: str | None = None
    when: dict[str, Any] = {}
    throttle: Annotated[str, Meta(extra={"check": units.spacing})] | None = None
    concurrency: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    result: str | dict[str, Any] | None = None
    topic: str | None = None
    debounce: Debounce | None = None
    batch: Batch | None = None

    @property
    def gathering(self) -> Debounce | Batch | None:
        """Says how a key's deliveries wait for further ones, if they do."""
        return self.batch or self.debounce

    @property
    def source(self) -> str | None:
        """Names the webhook or topic that feeds the flow."""
        return self.webhook or self.topic

    @property
    def identities(self) -> list[str]:
        """Returns what each step is known by, which does not change when others are inserted."""
        seen, identities = Counter(step.name for step in self.steps), []
        for step in self.steps:
            seen[action := step.action] += not step.name
            numbered = action if seen[action] == 1 else f"{action} #{seen[action]}"
            identities.append(step.name or numbered)
        return identities

    def journals(self, step: Step) -> bool:
        if step.once is not None:
            return step.once
        if step.emit:
            return False
        return self.auto_commit or bool(step.flow or (step.http and not step.only_reads))

    @property
    def pauses(self) -> set[str]:
        return {n for n, step in zip(self.identities, self.steps, strict=True) if step.is_pause}

    @property
    def awaited(self) -> set[str]:
        """Returns the names of the webhooks and topics that the flow's pauses wait for."""
        return {step.wait_for.source for step in self.steps if step.wait_for}


class Verify(Record, frozen=True):
    scheme: Scheme
    # A list lets the old and the new secret both be accepted during a rotation.
    secret: str | list[str]
    # Only the scheme "meta" uses this, in its handshake.
    verify_token: str | None = None
    # Only the scheme "twilio" uses this. It is the address that Twilio calls, without the query.
    url: str | None = None
    # Only the scheme "hmac" uses the remaining fields.
    header: str | None = None
    algorithm: Literal["sha1", "sha256", "sha384", "sha512"] = "sha256"
    encoding: Literal["hex", "base64"] = "hex"
    prefix: str = ""

    @property
    def secrets(self) -> list[str]:
        return [self.secret] if isinstance(self.secret, str) else self.secret


class Webhook(Record, frozen=True):
    description: str | None = None
    path: str | None = None
    token: str | None = None
    public: bool = False
    max_body: int | str = "32MiB"
    verify: Verify | None = None
    # This selects a delivery's id. The default comes from the scheme, and `false` turns it off.
    dedupe: Selectors | bool | None = None
    rate_limit: Rate | None = None
    key: Selectors | None = None
    lanes: Annotated[int, Meta(ge=1, le=64)] = 1
    reply: Literal["accepted", "flow"] = "accepted"
    reply_timeout: Duration | None = None
    timeout_reply: Respond | None = None
    labels: dict[str, str] = {}
    # An empty list allows every method.
    methods: list[str] = []
    # Pages from these origins may call it from a browser.
    cors: list[str] = []

    @property
    def allowed_methods(self) -> Sequence[str]:
        return [method.upper() for method in self.methods] or METHODS

    @property
    def key_selectors(self) -> tuple[str, ...]:
        return listed(self.key)

    @property
    def order(self) -> tuple[tuple[str, ...], int]:
        """Says how triggers get their key and lane. If it changes, stored ones are misplaced."""
        return (self.key_selectors, self.lanes)


class Topic(Record, frozen=True):
    description: str | None = None
    key: Selectors | None = None
    lanes: Annotated[int, Meta(ge=1, le=64)] = 1
    labels: dict[str, str] = {}

    @property
    def as_webhook(self) -> Webhook:
        """Apart from having no address, a topic works as a webhook does."""
        return Webhook(self.description, key=self.key, lanes=self.lanes, labels=self.labels)

    @classmethod
    def of(cls, webhook: Webhook) -> "Topic":
        return cls(webhook.description, webhook.key, webhook.lanes, webhook.labels)


class Policies(Record, frozen=True):
    payload_retention: Duration = "30d"
    history_retention: Duration = "90d"
    unattached: Duration = "5d"
    inactive: Duration = "30d"
    delete_after: Duration = "30d"
    # By default the window is as long as the senders of the schemes in use keep retrying.
    dedupe_window: Duration | None = None

    def cutoff(self, now: datetime) -> datetime:
        """Returns the time before which bodies may be purged. They never outlast their history."""
        kept_for = min(map(units.seconds, (self.payload_retention, self.history_retention)))
        return now - timedelta(seconds=kept_for)


class Plan(Record, frozen=True):
    """A plan limits what flows may use. A limit that is left out does not apply."""

    monthly_runs: Count | None = None
    max_runtime: Duration | None = None
    min_interval: Duration | None = None
    advanced_schedules: bool = True
    url_triggers: bool = True
    rate_limit: Rate | None = None
    flow_plus: Count = 0
    metered: bool = False


class Reader(Record, frozen=True):
    token: str
    # Without a list, the reader sees every flow.
    flows: list[str] | None = None
    topics: list[str] = []


class User(Record, frozen=True):
    token: str
    role: Literal["viewer", "operator"]
    # Without this, the user sees nothing that can come from a body.
    payloads: bool = True


class General(Record, frozen=True):
    """These settings apply to the project as a whole."""

    timezone: str = "UTC"
    plan: str | None = None
    plans: dict[str, Plan] = {}
    policies: Policies = Policies()
    readers: dict[str, Reader] = {}
    users: dict[str, User] = {}

    def plan_for(self, flow: Flow | None = None) -> Plan | None:
        """Returns the plan in force, or None if there is none or the flow has `plus = true`."""
        return None if flow and flow.plus else self.plans.get(self.plan or "")

    def max_runtime(self, flow: Flow) -> float:
        plan = self.plan_for(flow)
        if flow.max_runtime or not (plan and plan.max_runtime):
            return units.seconds(flow.max_runtime or "30m")
        # A metered plan lets runs exceed it, but one that hangs must still end.
        return units.seconds(plan.max_runtime) + (units.seconds("24h") if plan.metered else 0)


class Project(General, frozen=True, dict=True):
    variables: dict[str, Variable] = {}
    webhooks: dict[str, Webhook] = {}
    flows: dict[str, Flow] = {}
    topics: dict[str, Topic] = {}

    @cached_property
    def sources(self) -> dict[str, Webhook]:
        """Holds all that can feed a flow: the webhooks and the topics."""
        return self.webhooks | {name: topic.as_webhook for name, topic in self.topics.items()}

    @property
    def dedupe_window(self) -> float:
        deduped = (webhook for webhook in self.webhooks.values() if webhook.dedupe is not False)
        schemes = (webhook.verify.scheme for webhook in deduped if webhook.verify)
        needed = max((_RETRY_FOR_DAYS.get(scheme, 1) for scheme in schemes), default=1)
        return units.seconds(self.policies.dedupe_window or f"{needed}d")

    @cached_property
    def retained(self) -> set[str]:
        """Names the sources whose deliveries wait for no flow that may yet be attached."""
        return {name for flow in self.flows.values() for name in flow.awaited} | set(self.topics)

    @property
    def every_variable(self) -> dict[str, Variable]:
        """Holds the project's and each flow's variables, by their paths in the file."""
        tables = {f"flows.{name}.": flow.variables for name, flow in self.flows.items()}
        return {
            f"{path}variables.{name}": variable
            for path, table in ({"": self.variables} | tables).items()
            for name, variable in table.items()
        }

    @property
    def secrets(self) -> list[Variable]:
        return [one for one in self.every_variable.values() if one.type == "secret"]

    @property
    def general(self) -> General:
        return General(**{name: getattr(self, name) for name in General.__struct_fields__})


def digest(definition: object) -> str | None:
    """Returns a hash by which two definitions can be compared without keeping both."""
    if definition is None:
        return None
    return hashlib.sha256(msgspec.json.encode(definition, order="sorted")).hexdigest()[:20]


Kind = Literal["webhook", "url", "manual", "flow", "schedule", "backfill", "alarm", "topic"]
# Triggers of these kinds come through the queue of a flow's source.
DELIVERIES = ("webhook", "topic")
