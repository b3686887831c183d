"""Checks webhooks and URL triggers, with their tokens, selectors and mappings."""

import re
from functools import partial
from urllib.parse import urlsplit

from tidegate.basics import units
from tidegate.basics.errors import Fault
from tidegate.bodies import json_documents
from tidegate.project import labels, origins, overrides, selectors, templates
from tidegate.project.checks.names import (
    Faults,
    check_call,
    check_known,
    check_name,
    check_template,
)
from tidegate.project.checks.steps import check_respond
from tidegate.project.definitions import (
    METHODS,
    Flow,
    Project,
    UrlTrigger,
    Variable,
    Verify,
    Webhook,
    listed,
)

MAX_BODY = 256 * units.MIB
_PATH = re.compile(r"(?=.{1,200}$)[\w~-][\w.~-]*(?:/[\w~-][\w.~-]*)*", re.ASCII)
_SCHEME_KEYS = {"verify_token": "meta", "url": "twilio"}
_SCHEME_KEYS |= dict.fromkeys(("header", "algorithm", "encoding", "prefix"), "hmac")
_ID = re.compile(r"[\w.~-]{1,200}", re.ASCII)
_MAX_SELECTORS = 10


def check_webhook(path: str, webhook: Webhook, project: Project) -> Faults:
    if webhook.path is not None:
        if not _PATH.fullmatch(webhook.path):
            yield Fault(
                f"{path}.path",
                'must be like "orders" or "shop/orders": the part after /hooks/, in letters, '
                "digits and . _ ~ -",
            )
        if webhook.token is None and not (webhook.verify or webhook.public):
            why = "anyone can guess a chosen path; add token or verify, or say public = true"
            yield Fault(f"{path}.path", why)
    yield from check_token(f"{path}.token", webhook.token, project.variables)
    yield from _max_body(f"{path}.max_body", webhook.max_body)
    if webhook.verify:
        yield from _verify(f"{path}.verify", webhook.verify, project)
    if webhook.dedupe is True:
        yield Fault(f"{path}.dedupe", 'must be a selector such as "header:X-Id", or false')
    for key, given in (("dedupe", webhook.dedupe), ("key", webhook.key)):
        if isinstance(given, list) and not 0 < len(given) <= _MAX_SELECTORS:
            yield Fault(f"{path}.{key}", f"a list has 1 to {_MAX_SELECTORS} selectors")
        for text in listed(given):
            yield from check_selector(f"{path}.{key}", text)
    yield from _methods(f"{path}.methods", webhook.methods)
    for origin in webhook.cors:
        yield from check_call(f"{path}.cors", partial(origins.as_browsers_send, origin))
    if len(webhook.labels) > labels.MAX_LABELS:
        yield Fault(f"{path}.labels", f"there are at most {labels.MAX_LABELS}")
    for name, selector in webhook.labels.items():
        yield from check_name(f"{path}.labels.{name}", name)
        yield from check_selector(f"{path}.labels.{name}", selector)
    if webhook.lanes > 1 and webhook.key is None:
        yield Fault(f"{path}.key", "is needed to share triggers out among lanes")
    if webhook.reply != "flow" and (webhook.reply_timeout or webhook.timeout_reply):
        yield Fault(f"{path}.reply", 'must be "flow" for reply_timeout and timeout_reply')
    if webhook.timeout_reply:
        yield from check_respond(f"{path}.timeout_reply", webhook.timeout_reply, set())


def _verify(path: str, verify: Verify, project: Project) -> Faults:
    if not verify.secrets or not all(map(templates.sole_name, verify.secrets)):
        why = 'must be a secret variable, like "${name}", or a list of them'
        yield Fault(f"{path}.secret", why)
    else:
        for secret in verify.secrets:
            yield from check_token(f"{path}.secret", secret, project.variables)
    yield from check_token(f"{path}.verify_token", verify.verify_token, project.variables)
    plain = Verify(verify.scheme, verify.secret)
    for key, scheme in _SCHEME_KEYS.items():
        if verify.scheme != scheme and getattr(verify, key) != getattr(plain, key):
            yield Fault(f"{path}.{key}", f'goes with scheme = "{scheme}"')
    if verify.scheme == "hmac" and not verify.header:
        yield Fault(f"{path}.header", 'is needed for scheme = "hmac"')
    if verify.url is not None and not _is_plain_url(verify.url):
        yield Fault(
            f"{path}.url",
            'must be like "https://example.com/hooks/sms", with a valid port if any, and no query',
        )


def _is_plain_url(text: str) -> bool:
    if not re.fullmatch(r"https?://[^?#\s\x00-\x1f]+", text):
        return False
    try:
        url = urlsplit(text)
        return bool(url.hostname) and url.port != 0
    except ValueError:
        return False


def check_selector(path: str, text: str) -> Faults:
    try:
        if _source(text) == "parameterFile":
            yield Fault(path, "a file cannot be compared")
    except ValueError as error:
        yield Fault(path, str(error))


def _source(text: str) -> str:
    """Returns a selector's source. Raises ValueError if it is malformed or past a limit."""
    selector = selectors.parse(text)
    indexes = re.findall(r"(?<!\\)\[([0-9]+)\]", text) if selector.path else []
    if any(int(index) > json_documents.MAX_INDEX for index in indexes):
        raise ValueError(f"an index is at most {json_documents.MAX_INDEX}")
    return selector.source


def check_url_trigger(path: str, trigger: UrlTrigger, flow: Flow, project: Project) -> Faults:
    if trigger.id is not None:
        if not _ID.fullmatch(trigger.id):
            yield Fault(f"{path}.id", "must be up to 200 letters, digits or . _ ~ -")
        if trigger.token is None and not trigger.public:
            why = "anyone can guess a chosen id; add a token, or say public = true"
            yield Fault(f"{path}.id", why)
    yield from check_token(f"{path}.token", trigger.token, project.variables)
    yield from _max_body(f"{path}.max_body", trigger.max_body)
    yield from _methods(f"{path}.methods", trigger.methods)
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
            source = _source(text)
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


def _methods(path: str, methods: list[str]) -> Faults:
    for method in methods:
        yield from check_known(path, "HTTP method", method.upper(), METHODS)


def _max_body(path: str, amount: int | str) -> Faults:
    try:
        if not 0 < units.size(amount) <= MAX_BODY:
            yield Fault(path, "must be between 1 byte and 256MiB")
    except ValueError as error:
        yield Fault(path, str(error))


def check_token(path: str, token: str | None, scope: dict[str, Variable]) -> Faults:
    if token == "":
        yield Fault(path, "is empty")
    elif token and "${" in token:
        name = templates.sole_name(token)
        if name is None:
            yield Fault(path, 'must be a literal or one secret variable, like "${shop_token}"')
        else:
            secrets = [n for n, variable in scope.items() if variable.type == "secret"]
            yield from check_known(path, "secret project variable", name, secrets)
