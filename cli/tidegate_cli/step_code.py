"""Checks that the code which steps name is there, without running any of it."""

import ast
import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from tidegate.basics.errors import Fault, Invalid, suggest
from tidegate.project import project_file
from tidegate.project.definitions import Project
from tidegate.steps import scripts


def checked_project(folder: Path) -> Project:
    """Raises Invalid for a fault in the file or in the code that it names."""
    project = project_file.load(folder)
    if faults := check(project, folder):
        # One broken file would otherwise be named once for each of its steps.
        raise Invalid({fault.message: fault for fault in faults}.values())
    return project


def check(project: Project, folder: Path) -> list[Fault]:
    """Gives the faults that the code would have on any machine."""
    return [
        *missing(project, folder),
        *_unfit_args(project, folder),
        *_script_faults(project, folder, scripts.text_fault),
    ]


def warnings(project: Project, folder: Path) -> list[Fault]:
    """Gives the interpreters that this machine lacks. The runner's machine may have them."""

    def only_here(program: Path) -> str | None:
        return None if scripts.text_fault(program) else scripts.fault(program)

    return _script_faults(project, folder, only_here)


def missing(project: Project, folder: Path) -> Iterator[Fault]:
    function = cache(lambda target: _function_fault(target, folder))
    for name, flow in project.flows.items():
        for index, step in enumerate(flow.steps):
            path = f"flows.{name}.steps[{index}]"
            if step.python and (message := function(step.python)):
                yield Fault(f"{path}.python", message)
            if step.command and (message := _program_fault(step.command[0], folder)):
                yield Fault(f"{path}.command", message)


def _function_fault(target: str, folder: Path) -> str | None:
    module, _, name = target.partition(":")
    top = module.partition(".")[0]
    if PathFinder.find_spec(top, [str(folder)]) is None:
        if top in sys.modules or find_spec(top):
            return None
        beside = [path.stem for path in folder.glob("*.py")]
        return f'there is no module "{module}" in {folder}{suggest(module, beside)}'
    if top in sys.stdlib_module_names:
        return f'"{top}" is also a module of Python itself; rename your file'
    if (source := _source(module, folder)) is None:
        return f'there is no module "{module}" in {folder}'
    try:
        names = set(_names(ast.parse(source.read_bytes(), source.name)))
    except (SyntaxError, ValueError, OSError) as error:
        return f"{source.relative_to(folder)} cannot be loaded: {error}"
    if names & {name, "*", "__getattr__", "globals"}:
        return None
    hint = suggest(name, names)
    if source.name == "__init__.py" and (hidden := source.parent.with_suffix(".py")).is_file():
        hint = f"; this package hides {hidden.name}, so rename that file"
    return f'{source.relative_to(folder)} has no function "{name}"{hint}'


def _source(module: str, folder: Path) -> Path | None:
    base = folder.joinpath(*module.split("."))
    return next(filter(Path.is_file, (base / "__init__.py", base.with_suffix(".py"))), None)


def _unfit_args(project: Project, folder: Path) -> Iterator[Fault]:
    parameters = cache(lambda target: _parameters(target, folder))
    for name, flow in project.flows.items():
        for index, step in enumerate(flow.steps):
            if not (step.python and (found := parameters(step.python))):
                continue
            path, plain = f"flows.{name}.steps[{index}].args", [*found.posonlyargs, *found.args]
            known = [one.arg for one in (*plain[1:], *found.kwonlyargs)]
            needed = plain[1 : len(plain) - len(found.defaults)]
            needed += (
                a
                for a, default in zip(found.kwonlyargs, found.kw_defaults, strict=True)
                if not default
            )
            for given in () if found.kwarg else step.args.keys() - known:
                yield Fault(path, f'{step.python} takes no "{given}"{suggest(given, known)}')
            for lacking in (one.arg for one in needed if one.arg not in step.args):
                yield Fault(path, f'{step.python} needs "{lacking}"')


def _parameters(target: str, folder: Path) -> ast.arguments | None:
    """Answers only for a plain function that nothing else in its file could replace or wrap."""
    module, _, name = target.partition(":")
    with contextlib.suppress(SyntaxError, ValueError, OSError):
        source = _source(module, folder)
        tree = ast.parse(source.read_bytes() if source else b"")
        if sum(one in (name, "*", "globals") for one in _names(tree)) == 1:
            for node in tree.body:
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == name:
                    return None if node.decorator_list else node.args
    return None


def _names(tree: ast.AST) -> Iterator[str]:
    """Yields every name that the module may define. It errs towards too many, to refuse nothing."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.Name) and (type(node.ctx) is ast.Store or node.id == "globals"):
            yield node.id


def _script_faults(
    project: Project, folder: Path, fault: Callable[[Path], str | None]
) -> list[Fault]:
    faults = []
    for name, flow in project.flows.items():
        for index, step in enumerate(flow.steps):
            program = step.command[0] if step.command else ""
            if "/" not in program or _may_be_elsewhere(program) or _program_fault(program, folder):
                continue
            # Steps run in the project's folder, and a #! line may name a path from there.
            with contextlib.chdir(folder):
                if cause := fault(Path(program)):
                    path = f"flows.{name}.steps[{index}].command"
                    faults.append(Fault(path, f"{program} {cause}"))
    return faults


def _may_be_elsewhere(program: str) -> bool:
    """A program outside the project may exist only on the runner's machine."""
    return "${" in program or Path(program).is_absolute()


def _program_fault(program: str, folder: Path) -> str | None:
    if _may_be_elsewhere(program):
        return None
    path = folder / program
    if "/" not in program:
        misplaced = path.is_file() and not shutil.which(program)
        return f'write "./{program}" for a program beside the file' if misplaced else None
    if not path.is_file():
        return f"there is no {program} in {folder}"
    return None if os.access(path, os.X_OK) else f"{program} is not executable; chmod +x it"
