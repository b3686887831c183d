"""A body from a template, with each value made to fit its place."""

import re
from typing import Any
from xml.sax.saxutils import escape

from tidegate.bodies import encoding, forms
from tidegate.project import templates
from tidegate.steps.scope import Scope

_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"', re.DOTALL)
_XML_QUOTES = {'"': "&quot;", "'": "&apos;"}


def body(template: Any, content_type: str, scope: Scope) -> Any:
    """Text stays text, and a table or list stays one, for `contents.encode`."""
    if not isinstance(template, str):
        return scope.fill_json(template)
    kind = forms.media_type(content_type)

    def render(name: str, before: str) -> str:
        if "json" in kind:
            in_string = '"' in _JSON_STRING.sub("", before)
            if in_string:
                return encoding.as_json(scope.text(name))[1:-1]
            return encoding.as_json(scope.value(name))
        if kind == forms.URLENCODED:
            return encoding.form_text(scope.text(name), content_type)
        if "xml" in kind or "html" in kind:
            return escape(scope.text(name), _XML_QUOTES)
        return scope.text(name)

    return templates.fill(template, render)
