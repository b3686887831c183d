"""Checks the definition of an HTTP step."""

import re

from msgspec.structs import asdict, replace

from tidegate.basics.errors import Fault
from tidegate.bodies import encoding, flow_responses
from tidegate.project import templates, variables
from tidegate.project.checks.names import Faults, check_call, check_known, check_template
from tidegate.project.definitions import Auth, Flow, Http, Project, Step

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_CREDENTIALS_IN_URL = re.compile(r"[^/?#]*//[^/?#]*@")
_OAUTH = {"token_url", "client_id", "client_secret"}


def check_http(path: str, http: Http, known: set[str], flow: Flow, project: Project) -> Faults:
    filled = {"url": http.url, "headers": http.headers, "body": http.body, "sign": http.sign}
    if http.auth:
        filled |= {f"auth.{key}": value for key, value in asdict(http.auth).items()}
    if faults := [f for k, v in filled.items() for f in check_template(f"{path}.{k}", v, known)]:
        yield from faults
        return
    yield from _url(f"{path}.url", http.url)
    yield from check_known(f"{path}.method", "HTTP method", http.method.upper(), _METHODS)
    for name in http.headers:
        if not flow_responses.HEADER_NAME.fullmatch(name):
            yield Fault(f"{path}.headers", f'"{name}" is not a valid header name')
    yield from _body(f"{path}.body", http)
    for status in sorted(set(http.ok) & set(http.retry_on)):
        yield Fault(f"{path}.retry_on", f"{status} is in ok too")
    used = variables.step_names(Step(http=http))
    secrets = {name for name in used if variables.holds_secret(name, project.variables, flow)}
    if http.auth:
        yield from _auth(f"{path}.auth", http.auth, http, secrets)
    signers = [http.sign] if isinstance(http.sign, str) else http.sign
    if signers is not None and not (signers and {*map(templates.sole_name, signers)} <= secrets):
        yield Fault(f"{path}.sign", 'must be a secret variable, like "${name}", or a list of them')
    callers_set = variables.open_to_callers(project.variables, flow)
    urls = (http.url, (http.auth and http.auth.token_url) or "")
    hosts = (name for url in urls for name in templates.host_names(url))
    # No variable has a dot in its name, so one that does comes from a step or the trigger.
    open_hosts = [name for name in hosts if name in callers_set or "." in name]
    # A signature gives its secret to no one.
    sent = secrets & variables.step_names(Step(http=replace(http, sign=None)))
    if open_hosts and (sent or http.auth) and not http.allow_hosts:
        yield Fault(
            f"{path}.allow_hosts",
            f'is needed: callers choose the host through "{open_hosts[0]}", and the step sends '
            "a secret",
        )


def _url(path: str, url: str) -> Faults:
    if not re.match(r"https?://[^/?#]|\$\{", url, re.IGNORECASE):
        yield Fault(path, "must start with https:// or http:// and a host")


def _body(path: str, http: Http) -> Faults:
    content_type = {name.lower(): v for name, v in http.headers.items()}.get("content-type", "")
    if http.body is not None and not templates.names(content_type):
        yield from check_call(path, lambda: encoding.encode(http.body, content_type))


def _auth(path: str, auth: Auth, http: Http, secrets: set[str]) -> Faults:
    given = {key for key, value in asdict(auth).items() if value is not None}
    if given - {"password"} != {"user"} and given - {"scope"} != _OAUTH:
        why = "takes user and password, or token_url, client_id, client_secret and any scope"
        yield Fault(path, why)
    if "authorization" in map(str.lower, http.headers) or any(
        _CREDENTIALS_IN_URL.match(url) for url in (http.url, auth.token_url or "")
    ):
        yield Fault(path, "cannot go with an Authorization header or with credentials in a URL")
    if auth.token_url is not None:
        yield from _url(f"{path}.token_url", auth.token_url)
    if ":" in (auth.user or ""):
        yield Fault(f"{path}.user", 'cannot hold ":"')
    for key, template in (("password", auth.password), ("client_secret", auth.client_secret)):
        # Some APIs take their key as the user, with "X" for a password.
        if template and len(template) > 1 and not secrets & templates.names(template):
            yield Fault(
                f"{path}.{key}",
                f'must come from a secret variable, like "${{erp_{key}}}": anything else would '
                "be stored with the project",
            )
