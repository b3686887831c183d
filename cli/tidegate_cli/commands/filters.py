"""Gives commands the options of the one filter for triggers."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from tidegate_cli.commands import options

Filters = dict[str, Any]
_OPTIONS = {
    "flow": options.FlowFilter,
    "webhook": Annotated[str | None, typer.Option(help="Only this webhook's.")],
    "topic": Annotated[str | None, typer.Option(help="Only this topic's.")],
    "status": options.StatusFilter,
    "parked": Annotated[bool | None, typer.Option("--parked", help="Only parked ones.")],
    "held": Annotated[bool | None, typer.Option("--held", help="Only those that hold a key.")],
    "since": Annotated[str | None, typer.Option(metavar="TIME", help="Received from then.")],
    "until": Annotated[str | None, typer.Option(metavar="TIME", help="Received before then.")],
    "label": Annotated[
        list[str] | None, typer.Option(metavar="NAME:VALUE", help="With this label; repeatable.")
    ],
    "q": Annotated[
        str | None, typer.Option("--q", "-q", metavar="TEXT", help="With this in a body or error.")
    ],
    "cause": Annotated[str | None, typer.Option(help="Of this group of `tidegate failures`.")],
}


def takes_filter(command: Callable[..., None]) -> Callable[..., None]:
    """Puts the filter's options in place of the command's parameter `filters`."""

    @functools.wraps(command)
    def spelled_out(**given: Any) -> None:
        chosen = {name: given.pop(name) for name in _OPTIONS}
        command(filters={name: v for name, v in chosen.items() if v is not None}, **given)

    kind, own = inspect.Parameter.KEYWORD_ONLY, inspect.signature(command).parameters
    parameters = [one.replace(kind=kind) for one in own.values() if one.name != "filters"]
    parameters[1:1] = [
        inspect.Parameter(name, kind, default=None, annotation=option)
        for name, option in _OPTIONS.items()
    ]
    vars(spelled_out)["__signature__"] = inspect.Signature(parameters)
    spelled_out.__annotations__ = {one.name: one.annotation for one in parameters}
    return spelled_out
