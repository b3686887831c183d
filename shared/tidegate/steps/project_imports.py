"""Makes a process import the project's modules from a copy, under their real paths.

A file that is named like a module which Tidegate needs, such as `queue.py`, is loaded under an
alias. The project's own imports are led there, and everyone else gets the real module.
"""

import builtins
import linecache
import mmap
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib import machinery, util
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

Content = TypeVar("Content", bytes, memoryview)

_ALIAS = "project__"
_aliased: set[str] = set()


class PackedCode(NamedTuple, Generic[Content]):
    files: dict[bytes, Content]
    # Tidegate imports these top-level modules itself, so no project file may take their place.
    reserved: frozenset[str]


def install_from(descriptor: int) -> None:
    """`descriptor` is the runner's copy of the code."""
    # The copy is mapped, so that all workers share its memory and each reads only what it imports.
    copy = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    os.close(descriptor)
    install(msgspec.msgpack.decode(copy, type=PackedCode[memoryview]))


def install(packed: PackedCode[bytes] | PackedCode[memoryview]) -> None:
    """Call it in the project's folder."""
    root = Path.cwd()
    files = {
        root / os.fsdecode(name): memoryview(content) for name, content in packed.files.items()
    }
    folders = {root, *(up for path in files for up in path.parents if up.is_relative_to(root))}

    def finder(entry: str) -> _Finder:
        if (folder := Path(entry).resolve() if ".." in entry else root / entry) not in folders:
            raise ImportError(f"{entry} is not among the project's code")
        return _Finder(folder, files, folders, packed.reserved if folder == root else frozenset())

    for name, _ in finder(str(root)).iter_modules():
        # Tidegate and the standard modules already loaded get no alias, as steps rely on them too.
        basic = name in sys.modules and name in sys.stdlib_module_names
        if name in packed.reserved and not (basic or name == "tidegate"):
            _aliased.add(name)
    if _aliased:
        _redirect_imports_to_aliases()
    # Python checks cached bytecode by size and whole second, and so would miss a quick edit.
    sys.dont_write_bytecode = True
    sys.path_hooks.insert(0, finder)
    for entry in [entry for entry in sys.path_importer_cache if Path(entry) in folders]:
        del sys.path_importer_cache[entry]
    sys.path.insert(0, str(root))


def name_of(module: str) -> str:
    """Returns the name under which the project's code gets this module, which may be an alias."""
    return _ALIAS + module if module.partition(".")[0] in _aliased else module


def _redirect_imports_to_aliases() -> None:
    plain = builtins.__import__

    def import_module(
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        # An import from C code comes with its Python caller's globals. Its list gives it away.
        statement = not (level or isinstance(fromlist, list))
        if statement and globals and isinstance(globals.get("__loader__"), _Loader):
            name = name_of(name)
        return plain(name, globals, locals, fromlist or (), level)

    builtins.__import__ = import_module


class _Finder:
    """Finds modules in one folder. A Python file that was added after the copy is not there."""

    def __init__(
        self,
        folder: Path,
        files: Mapping[Path, memoryview],
        folders: set[Path],
        reserved: frozenset[str],
    ) -> None:
        self._folder = folder
        self._files = files
        self._folders = folders
        self._reserved = reserved
        self._compiled = FileFinder(
            str(folder),
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        name = fullname.rpartition(".")[2]
        if fullname.removeprefix(_ALIAS) in _aliased and self._reserved:
            name = name.removeprefix(_ALIAS)
        hidden, package = fullname in self._reserved, self._folder / name
        for path in (package / "__init__.py", self._folder / f"{name}.py"):
            if path in self._files:
                loader = _Loader(fullname, str(path), self._files[path])
                if hidden:
                    return None
                return util.spec_from_file_location(fullname, path, loader=loader)
        if package in self._folders:
            # This is a package without __init__.py, to which Python prefers any regular package.
            spec = ModuleSpec(fullname, None)
            spec.submodule_search_locations = [str(package)]
            return spec
        return None if hidden else self._compiled.find_spec(fullname, target)

    def iter_modules(self, prefix: str = "") -> Iterator[tuple[str, bool]]:
        """pkgutil calls this, and frameworks use pkgutil to find plugins."""
        for path in sorted(self._files):
            is_package = path.name == "__init__.py"
            if (module := path.parent if is_package else path).parent == self._folder:
                yield prefix + module.stem, is_package

    def invalidate_caches(self) -> None:
        self._compiled.invalidate_caches()


class _Loader(SourceFileLoader):
    def __init__(self, fullname: str, path: str, source: memoryview) -> None:
        super().__init__(fullname, path)
        self._source = source

    def get_data(self, path: str) -> bytes:
        return bytes(self._source) if path == self.path else super().get_data(path)

    def get_code(self, fullname: str | None) -> CodeType:
        source = bytes(self._source)
        code: CodeType = compile(source, self.path, "exec", dont_inherit=True)
        lines = [f"{line}\n" for line in util.decode_source(source).split("\n")]
        # An entry without a modification time stays, so tracebacks show the code that really ran.
        entry: Any = (len(source), None, lines, self.path)
        linecache.cache[self.path] = entry
        return code
