"""Runs a respond step, which sets the response that the flow's sender gets."""

from tidegate.context import Context
from tidegate.project.definitions import Respond
from tidegate.steps import body_templates
from tidegate.steps.errors import BadInput
from tidegate.steps.scope import Scope


def run(respond: Respond, context: Context, scope: Scope) -> None:
    headers = {name.lower(): scope.fill(value) for name, value in respond.headers.items()}
    try:
        body = body_templates.body(respond.body, headers.get("content-type", ""), scope)
        context.respond(status=respond.status, headers=headers, body=body)
    except ValueError as error:
        raise BadInput(str(error)) from None
