"""Checks of webhooks, URL triggers and their mappings."""

import re

from tidegate import overrides, selectors, templates, units
from tidegate.checks.names import (
    Faults,
    check_known,
    check_template,
)
from tidegate.definitions import (
    Flow,
    Project,
    UrlTrigger,
    Variable,
    Webhook,
)
from tidegate.faults import Fault

MAX_BODY = 256 * units.MIB
_PATH = re.compile(r"(?=.{1,200}$)[\w~-][\w.~-]*(?:/[\w~-][\w.~-]*)*", re.ASCII)
_ID = re.compile(r"[\w.~-]{1,200}", re.ASCII)
_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")


def check_webhook(path: str, webhook: Webhook, project: Project) -> Faults:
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
    yield from _max_body(f"{path}.max_body", webhook.max_body)


def check_url_trigger(path: str, trigger: UrlTrigger, flow: Flow, project: Project) -> Faults:
    if trigger.id is not None:
        if not _ID.fullmatch(trigger.id):
            yield Fault(f"{path}.id", "must be up to 200 letters, digits or . _ ~ -")
        if trigger.token is None and not trigger.public:
            yield Fault(
                f"{path}.id", "anyone can guess a chosen id; add a token, or say public = true"
            )
    yield from _token(f"{path}.token", trigger.token, project.variables)
    yield from _max_body(f"{path}.max_body", trigger.max_body)
    for method in trigger.methods:
        yield from check_known(f"{path}.methods", "HTTP method", method.upper(), _METHODS)
    if trigger.mode == "redirect" and trigger.success_url is None:
        yield Fault(f"{path}.success_url", 'is needed for mode = "redirect"')
    for key in ("success_url", "error_url"):
        if (url := getattr(trigger, key)) is not None:
            yield from check_template(f"{path}.{key}", url, {"runId"})
            if not re.fullmatch(r"(https?://[^/?#\s]|/)[^\x00-\x1f]*", url):
                yield Fault(f"{path}.{key}", "must start with https://, http:// or /")
    yield from check_mapping(f"{path}.mapping", trigger.mapping or {}, flow, project)


def check_mapping(path: str, mapping: dict[str, str], flow: Flow, project: Project) -> Faults:
    table = overrides.slots(project.variables, flow) if mapping else {}
    for name, text in mapping.items():
        here = f"{path}.{name}"
        try:
            source = selectors.parse(text).source
        except ValueError as error:
            yield Fault(here, str(error))
            continue
        if name not in table:
            yield from check_known(here, "variable", name, table)
        elif table[name].secret:
            yield Fault(here, "a secret cannot be overridden")
        elif table[name].type == "file" and source not in ("parameterFile", "body"):
            yield Fault(here, "a file variable takes parameterFile:NAME or body")
        elif table[name].type != "file" and source == "parameterFile":
            yield Fault(here, 'parameterFile needs a variable with type = "file"')


def _max_body(path: str, amount: int | str) -> Faults:
    try:
        if not 0 < units.size(amount) <= MAX_BODY:
            yield Fault(path, "must be between 1 byte and 256MiB")
    except ValueError as error:
        yield Fault(path, str(error))


def _token(path: str, token: str | None, scope: dict[str, Variable]) -> Faults:
    if token == "":
        yield Fault(path, "is empty")
    elif token and "${" in token:
        name = templates.sole_name(token)
        if name is None:
            yield Fault(path, 'must be a literal or one secret variable, like "${shop_token}"')
        else:
            secrets = [n for n, variable in scope.items() if variable.type == "secret"]
            yield from check_known(path, "secret project variable", name, secrets)
