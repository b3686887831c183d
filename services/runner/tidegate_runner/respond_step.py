"""Sets the webhook's reply."""

from tidegate import variables
from tidegate.context import Context
from tidegate.definitions import Respond
from tidegate_runner import fitting
from tidegate_runner.values import BadInput, Scope


def run(respond: Respond, context: Context, scope: Scope) -> None:
    headers = {name.lower(): scope.fill(value) for name, value in respond.headers.items()}
    body = respond.body
    if isinstance(body, str):
        body = fitting.text_body(body, headers.get("content-type", "").lower(), scope)
    elif body is not None:
        body = variables.as_json(scope.fill_json(body))
        headers.setdefault("content-type", "application/json")
    try:
        context.respond(status=respond.status, headers=headers, body=body)
    except ValueError as error:
        raise BadInput(str(error)) from None
