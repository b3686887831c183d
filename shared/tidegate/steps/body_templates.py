"""Fills in a body's template, and escapes each value for the body's content type."""

import re
from typing import Any
from xml.sax.saxutils import escape

from tidegate.bodies import encoding, forms
from tidegate.project import templates
from tidegate.steps.scope import Scope

_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"', re.DOTALL)
_XML_QUOTES = {'"': "&quot;", "'": "&apos;"}


def body(template: Any, content_type: str, scope: Scope) -> Any:
    """Returns text for a text template, and a table or list for `encoding.encode` otherwise."""
    if not isinstance(template, str):
        return scope.fill_json(template)
    if (sole := templates.sole_name(template)) and isinstance(scope.value(sole), dict | list):
        return scope.value(sole)
    kind = forms.media_type(content_type)

    def render(name: str, before: str) -> str:
        if "json" in kind:
            # A quote that is left over means that the placeholder is inside a string.
            if '"' in _JSON_STRING.sub("", before):
                return encoding.as_json(scope.text(name))[1:-1]
            return encoding.as_json(scope.value(name))
        if kind == forms.URLENCODED:
            return encoding.form_text(scope.text(name), content_type)
        if "xml" in kind or "html" in kind:
            return escape(scope.text(name), _XML_QUOTES)
        return scope.text(name)

    return templates.fill(template, render)
