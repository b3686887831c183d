"""Lists the top-level modules that Tidegate's own code may import in a worker at any time."""

import re
import sys
from functools import cache
from importlib import metadata

# This finds modules in a package's RECORD file, and skips loose scripts in folders like `tools`.
_TOP_LEVEL = re.compile(r"^(\w+)(?:\.|/(?:\w+/)*__init__\.py)", re.MULTILINE)


@cache
def names() -> frozenset[str]:
    """The names cover the standard library, Tidegate's dependencies and their optional ones."""
    found = {*sys.stdlib_module_names, "tidegate", "tidegate_runner"}
    seen, packages = set(), ["tidegate"]
    while packages:
        if (name := packages.pop()) in seen:
            continue
        seen.add(name)
        try:
            package = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            continue
        found.update(_TOP_LEVEL.findall(package.read_text("RECORD") or ""))
        for requirement in package.requires or ():
            needed = re.split(r"[^\w.-]", requirement)[0].lower().replace("-", "_")
            if "extra" not in (condition := requirement.partition(";")[2]):
                packages.append(needed)
            elif name != "tidegate" and not re.search("dev|doc|test", condition):
                # Libraries try to import their optional packages, installed or not.
                found.add(needed)
    return frozenset(found)
