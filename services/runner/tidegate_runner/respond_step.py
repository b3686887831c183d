"""Sets the webhook's reply."""

from tidegate.context import Context
from tidegate.definitions import Respond
from tidegate_runner import fitting
from tidegate_runner.values import BadInput, Scope


def run(respond: Respond, context: Context, scope: Scope) -> None:
    headers = {name.lower(): scope.fill(value) for name, value in respond.headers.items()}
    try:
        body = fitting.body(respond.body, headers.get("content-type", ""), scope)
        context.respond(status=respond.status, headers=headers, body=body)
    except ValueError as error:
        raise BadInput(str(error)) from None
