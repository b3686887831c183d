"""A text body from a template, with each value made to fit its place."""

import re
from urllib.parse import quote_plus
from xml.sax.saxutils import escape

from tidegate import templates, variables
from tidegate_runner.values import Scope

_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"', re.DOTALL)
_XML_QUOTES = {'"': "&quot;", "'": "&apos;"}


def text_body(template: str, content_type: str, scope: Scope) -> str:
    def render(name: str, before: str) -> str:
        if "json" in content_type:
            in_string = '"' in _JSON_STRING.sub("", before)
            if in_string:
                return variables.as_json(scope.text(name))[1:-1]
            return variables.as_json(scope.value(name))
        if "x-www-form-urlencoded" in content_type:
            return quote_plus(scope.text(name))
        if "xml" in content_type or "html" in content_type:
            return escape(scope.text(name), _XML_QUOTES)
        return scope.text(name)

    return templates.fill(template, render)
