"""Turns a description of a call into a method that `Client` blocks in and `AsyncClient` awaits."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator, Iterator
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from tidegate.client.calls import Call, Event, Feed, Listing

if TYPE_CHECKING:
    from tidegate.client.clients import AsyncClient, Client

P = ParamSpec("P")
T = TypeVar("T")
Blocking = TypeVar("Blocking")
Awaited = TypeVar("Awaited")


class _Method(Generic[P, Blocking, Awaited]):
    """Makes a method of a description, which the client's method named `sender` carries out."""

    def __init__(self, describe: Callable[..., object], sender: str) -> None:
        @wraps(describe)
        def method(client: object, /, *arguments: object, **options: object) -> object:
            return getattr(client, sender)(describe(client, *arguments, **options))

        self._method = method

    @overload
    def __get__(self, client: "Client", owner: type) -> Callable[P, Blocking]: ...
    @overload
    def __get__(self, client: "AsyncClient", owner: type) -> Callable[P, Awaited]: ...
    @overload
    def __get__(self, client: None, owner: type) -> Callable[..., Any]: ...
    def __get__(self, client: object, owner: type) -> Any:
        return self._method.__get__(client, owner)


def call_method(
    describe: Callable[Concatenate[Any, P], Call[T]],
) -> _Method[P, T, Coroutine[Any, Any, T]]:
    return _Method(describe, "_answer")


def list_method(
    describe: Callable[Concatenate[Any, P], Listing[T]],
) -> _Method[P, Iterator[T], AsyncIterator[T]]:
    return _Method(describe, "_items")


def feed_method(
    describe: Callable[Concatenate[Any, P], Feed],
) -> _Method[P, Generator[Event, None, None], AsyncGenerator[Event, None]]:
    return _Method(describe, "_events")
