"""The rules that a well-shaped project must also meet."""

import re
import zoneinfo
from collections.abc import Iterable, Iterator

from tidegate import templates, units, variables
from tidegate.definitions import STEP_KINDS, Flow, Http, Project, Step, Variable, Webhook
from tidegate.faults import Fault, Invalid, suggest

MAX_BODY = 256 * units.MIB
MAX_STEPS = 200

# Names of flows stand in NATS subjects, where a dot, star or space would mean something.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
_PATH = re.compile(r"(?=.{1,200}$)[\w~-][\w.~-]*(?:/[\w~-][\w.~-]*)*", re.ASCII)
_PYTHON = re.compile(r"[\w-]+(?:\.[\w-]+)*:\w+")
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_DEFAULTS: dict[str, tuple[type, ...]] = {
    "text": (str,),
    "file": (str,),
    "number": (int, float),
    "boolean": (bool,),
}

Faults = Iterator[Fault]


def check(project: Project) -> None:
    if faults := list(_project(project)):
        raise Invalid(faults)


def _project(project: Project) -> Faults:
    yield from _timezone("timezone", project.timezone)
    yield from _variables("variables", project.variables)
    for name, webhook in project.webhooks.items():
        yield from _name(f"webhooks.{name}", name)
        yield from _webhook(f"webhooks.{name}", webhook, project)
    yield from _unique((f"webhooks.{n}.path", w.path) for n, w in project.webhooks.items())
    for name, flow in project.flows.items():
        yield from _name(f"flows.{name}", name)
        yield from _flow(f"flows.{name}", flow, project)


def _timezone(path: str, name: str) -> Faults:
    try:
        zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        hint = suggest(name, zoneinfo.available_timezones())
        yield Fault(path, f'"{name}" is not a time zone such as "Europe/Berlin"{hint}')


def _name(path: str, name: str) -> Faults:
    if not _NAME.fullmatch(name):
        yield Fault(path, "a name is up to 64 of the characters A-Z, a-z, 0-9, _ and -")


def _unique(values: Iterable[tuple[str, str | None]]) -> Faults:
    first: dict[str, str] = {}
    for path, value in values:
        if value is not None and first.setdefault(value, path) != path:
            yield Fault(path, f'"{value}" is already taken by {first[value]}')


def _known(path: str, kind: str, name: str, known: Iterable[str]) -> Faults:
    if name not in known:
        yield Fault(path, f'there is no {kind} "{name}"{suggest(name, known)}')


def _variables(path: str, table: dict[str, Variable]) -> Faults:
    # Commands see names in upper case, so two may not differ by case alone.
    yield from _unique((f"{path}.{name}", name.upper()) for name in table)
    for name, variable in table.items():
        here = f"{path}.{name}"
        if not _VARIABLE.fullmatch(name):
            yield Fault(here, "a variable's name is up to 64 letters, digits or _, no digit first")
        if name in variables.PROPS:
            yield Fault(here, "this name belongs to a run-time property")
        yield from (_secret if variable.type == "secret" else _plain_variable)(here, variable)


def _secret(path: str, variable: Variable) -> Faults:
    if bool(variable.env) == bool(variable.file):
        yield Fault(path, "a secret needs either env or file")
    if variable.default is not None:
        yield Fault(f"{path}.default", "a secret has no default, which would be stored")
    if variable.public:
        yield Fault(f"{path}.public", "a secret cannot be public")


def _plain_variable(path: str, variable: Variable) -> Faults:
    if variable.env is not None or variable.file is not None:
        yield Fault(path, 'env and file are for type = "secret"; other variables take a default')
    allowed = _DEFAULTS.get(variable.type)
    if variable.default is not None and allowed and type(variable.default) not in allowed:
        yield Fault(
            f"{path}.default",
            f'does not fit type = "{variable.type}"; the types are text, number, boolean, '
            "json and file",
        )


def _webhook(path: str, webhook: Webhook, project: Project) -> Faults:
    if webhook.path is not None:
        if not _PATH.fullmatch(webhook.path):
            yield Fault(
                f"{path}.path",
                'must be like "orders" or "shop/orders": the part after /hooks/, in letters, '
                "digits and . _ ~ -",
            )
        if webhook.token is None and not webhook.public:
            yield Fault(
                f"{path}.path", "anyone can guess a chosen path; add a token, or say public = true"
            )
    yield from _token(f"{path}.token", webhook.token, project.variables)
    try:
        if not 0 < units.size(webhook.max_body) <= MAX_BODY:
            yield Fault(f"{path}.max_body", "must be between 1 byte and 256MiB")
    except ValueError as error:
        yield Fault(f"{path}.max_body", str(error))


def _token(path: str, token: str | None, scope: dict[str, Variable]) -> Faults:
    if token == "":
        yield Fault(path, "is empty")
    elif token and "${" in token:
        name = templates.sole_name(token)
        if name is None:
            yield Fault(path, 'must be a literal or one secret variable, like "${shop_token}"')
        else:
            secrets = [n for n, variable in scope.items() if variable.type == "secret"]
            yield from _known(path, "secret project variable", name, secrets)


def _flow(path: str, flow: Flow, project: Project) -> Faults:
    if flow.webhook is not None:
        yield from _known(f"{path}.webhook", "webhook", flow.webhook, project.webhooks)
    yield from _variables(f"{path}.variables", flow.variables)
    for name, variable in flow.variables.items():
        here = f"{path}.variables.{name}"
        if variable.type != "text":
            continue
        if faults := list(_template(f"{here}.default", variable.default, set(project.variables))):
            yield from faults
            return
        if variable.public and variables.holds_secret(name, project.variables, flow):
            yield Fault(f"{here}.public", "a variable that holds a secret cannot be public")
    for name in flow.secrets:
        yield from _known(f"{path}.secrets", "project variable", name, project.variables)
    if not 0 < len(flow.steps) <= MAX_STEPS:
        yield Fault(f"{path}.steps", f"a flow has 1 to {MAX_STEPS} steps")
    for index, step in enumerate(flow.steps):
        yield from _step(f"{path}.steps[{index}]", step, flow, project)


def _template(path: str, template: object, known: set[str]) -> Faults:
    try:
        unknown = templates.names(template) - known
    except ValueError as error:
        yield Fault(path, str(error))
        return
    for name in sorted(unknown):
        hint = suggest(name, known) or '; write "$${" for the characters themselves'
        yield Fault(path, f'there is no variable "{name}"{hint}')


def _step(path: str, step: Step, flow: Flow, project: Project) -> Faults:
    if sum(getattr(step, kind) is not None for kind in STEP_KINDS) != 1:
        yield Fault(path, f"a step has exactly one of {', '.join(STEP_KINDS)}")
    if step.python is not None and not _PYTHON.fullmatch(step.python):
        yield Fault(f"{path}.python", 'must be "module:function", such as "shop:import_order"')
    known = {*project.variables, *flow.variables, *variables.PROPS}
    if step.command is not None:
        if not step.command or not step.command[0]:
            yield Fault(f"{path}.command", "needs the program to run as its first item")
        yield from _template(f"{path}.command", step.command, known)
    if http := step.http:
        faults = [
            fault
            for key in ("url", "headers", "body")
            for fault in _template(f"{path}.http.{key}", getattr(http, key), known)
        ]
        yield from faults or _http(f"{path}.http", step, http, flow, project)


def _http(path: str, step: Step, http: Http, flow: Flow, project: Project) -> Faults:
    if not re.match(r"https?://[^/?#]|\$\{", http.url, re.IGNORECASE):
        yield Fault(f"{path}.url", "must start with https:// or http:// and a host")
    yield from _known(f"{path}.method", "HTTP method", http.method.upper(), _METHODS)
    for name in http.headers:
        if not _HEADER.fullmatch(name):
            yield Fault(f"{path}.headers", f'"{name}" is not a valid header name')
    scope = project.variables | flow.variables
    open_hosts = [
        name
        for name, before in templates.places(http.url)
        if templates.chooses_host(before) and name in scope and scope[name].public
    ]
    sends_secret = any(
        variables.holds_secret(name, project.variables, flow) for name in variables.step_names(step)
    )
    if open_hosts and sends_secret and not http.allow_hosts:
        yield Fault(
            f"{path}.allow_hosts",
            f'is needed: callers choose the host through "{open_hosts[0]}", and the step sends '
            "a secret",
        )
