"""Turns parsed TOML or JSON into definitions, naming every unknown key and wrong type.

msgspec alone stops at the first fault, leaves table keys out of its path and suggests nothing.
"""

import datetime
import math
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from tidegate.basics.errors import Fault, Invalid, suggest

T = TypeVar("T")

MAX_NESTING = 64
_KINDS: dict[type, tuple[tuple[type, ...], str]] = {
    inspect.StrType: ((str,), "text in quotes"),
    inspect.LiteralType: ((str,), "text in quotes"),
    inspect.BoolType: ((bool,), "true or false"),
    inspect.IntType: ((int,), "a whole number"),
    inspect.ListType: ((list,), "a list"),
    inspect.DictType: ((dict,), "a table"),
    inspect.StructType: ((dict,), "a table"),
    inspect.NoneType: ((type(None),), ""),
}


def convert(document: object, into: type[T], *, path: str = "", camel: bool = False) -> T:
    """Raises Invalid with every fault. Keys are in snake_case, or with `camel` in either case."""
    converter = _Converter(camel)
    clean = converter.value(document, inspect.type_info(into), path)
    if converter.faults:
        raise Invalid(converter.faults)
    return msgspec.convert(clean, into)


def _join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def _bare(shape: inspect.Type) -> inspect.Type:
    return shape.type if isinstance(shape, inspect.Metadata) else shape


class _Converter:
    def __init__(self, camel: bool) -> None:
        self._camel = camel
        self.faults: list[Fault] = []

    def value(self, value: Any, shape: inspect.Type, path: str) -> Any:
        if isinstance(shape, inspect.AnyType):
            return self._json(value, path, 0)
        if isinstance(value, datetime.date | datetime.time):
            value = value.isoformat()
        options = shape.types if isinstance(shape, inspect.UnionType) else (shape,)
        for option in options:
            if type(value) in _KINDS[type(_bare(option))][0]:
                return self._matching(value, option, path)
        self.faults.append(Fault(path, _wrong_type(value, options)))
        return None

    def _matching(self, value: Any, shape: inspect.Type, path: str) -> Any:
        match shape:
            case inspect.Metadata(extra={"check": check}):
                try:
                    check(value)
                except ValueError as error:
                    self.faults.append(Fault(path, str(error)))
            case inspect.StructType():
                return self._struct(value, shape, path)
            case inspect.DictType(value_type=inner):
                return {k: self.value(v, inner, _join(path, k)) for k, v in value.items()}
            case inspect.ListType(item_type=inner):
                return [self.value(v, inner, f"{path}[{i}]") for i, v in enumerate(value)]
            case inspect.LiteralType(values=words) if value not in words:
                known = [str(word) for word in words]
                message = f'"{value}" is not one of {", ".join(known)}{suggest(value, known)}'
                self.faults.append(Fault(path, message))
            case inspect.IntType(ge=int(least), le=int(most)) if not least <= value <= most:
                self.faults.append(Fault(path, f"{value} is not between {least} and {most}"))
        return value

    def _struct(self, table: dict[str, Any], shape: inspect.StructType, path: str) -> Any:
        fields = {field.name.rstrip("_"): field for field in shape.fields}
        if self._camel:
            fields |= {field.encode_name: field for field in shape.fields}
        clean = {}
        for key, value in table.items():
            if field := fields.get(key):
                clean[field.encode_name] = self.value(value, field.type, _join(path, key))
            else:
                hint = suggest(key, fields) or f"; the keys here are {', '.join(fields)}"
                self.faults.append(Fault(_join(path, key), f"unknown key{hint}"))
        for field in shape.fields:
            if field.required and field.encode_name not in clean:
                key = field.encode_name if self._camel else field.name
                self.faults.append(Fault(_join(path, key), "is missing"))
        return clean

    def _json(self, value: Any, path: str, depth: int) -> Any:
        if depth > MAX_NESTING:
            self.faults.append(Fault(path, f"is nested more than {MAX_NESTING} deep"))
        elif isinstance(value, dict):
            return {k: self._json(v, _join(path, k), depth + 1) for k, v in value.items()}
        elif isinstance(value, list):
            return [self._json(v, f"{path}[{i}]", depth + 1) for i, v in enumerate(value)]
        elif isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        elif isinstance(value, float) and not math.isfinite(value):
            self.faults.append(Fault(path, f"{value} is not a number that JSON can hold"))
        return value


def _wrong_type(value: object, options: tuple[inspect.Type, ...]) -> str:
    # The message leaves the value itself out, because it may be a token.
    wanted = " or ".join(filter(None, (_KINDS[type(_bare(option))][1] for option in options)))
    found = {str: "text", bool: "true or false", list: "a list", dict: "a table"}
    kind = "null" if value is None else found.get(type(value), "a number")
    message = f"must be {wanted}, not {kind}"
    if isinstance(shape := _bare(options[0]), inspect.StructType):
        return f"{message}; its keys are {', '.join(field.name for field in shape.fields)}"
    if isinstance(options[0], inspect.Metadata) and options[0].extra_json_schema:
        return f"{message}; {options[0].extra_json_schema['description']}"
    return message
