"""Applies the project file as `up` starts. If it is refused, the earlier definitions stay."""

import sys

from tidegate.basics.errors import Fault, Invalid
from tidegate.model import subjects
from tidegate.model.catalog import Catalog
from tidegate.model.changes import NeedsConsent
from tidegate.model.events import DefinitionsChanged
from tidegate.project import local_values, project_file
from tidegate.project.secrets import Secrets
from tidegate.service.settings import Settings
from tidegate.store import streams
from tidegate.store.apply import Applier
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log
from tidegate.store.open_pauses import OpenPauses
from tidegate.store.troubles import Holdup, Trouble, persist
from tidegate_cli import step_code

_REFUSED = f"{project_file.NAME} was refused, so the definitions from before are in force"
_LONGEST_CAUSE = 2000


def _python_steps(catalog: Catalog) -> int:
    return sum(bool(s.python) for flow in catalog.flows.values() for s in flow.definition.steps)


class StartFile:
    def __init__(self, settings: Settings, *, force: bool, discard_waiting: bool) -> None:
        """Raises Invalid for a faulty file only if there is no earlier log to fall back on."""
        self.lacks_the_code = False
        self._settings = settings
        self._folder = settings.project
        self._secrets = Secrets(settings.project, settings.env_file)
        self._consent = {"force": force, "discard_waiting": discard_waiting}
        self._refusal: Invalid | NeedsConsent | None = None
        self._holdup = Holdup()
        try:
            self._project = project_file.load(settings.project)
            if faults := local_values.faults(self._project, self._secrets):
                raise Invalid(faults)
        except Invalid as error:
            if not (settings.nats or (settings.data / "broker").is_dir()):
                raise
            self._refusal = error
            return
        # These are only warnings, because one flow's broken code must not hold back other changes.
        code = (self._project, self._folder)
        unset = local_values.warnings(self._project, self._secrets)
        for fault in (*step_code.check(*code), *step_code.warnings(*code), *unset):
            print(f"Warning: {fault}", file=sys.stderr)

    async def apply(self, log: Log) -> tuple[Catalog, str]:
        """Gives the definitions in force, and what became of the file."""
        live, paused = LiveCatalog(log), OpenPauses(log, self._settings.folder("pauses"))
        applier = Applier(log, live, self._secrets, paused)
        if self._refusal is None:
            try:
                changes = await persist(
                    "apply the file", lambda: applier.apply_file(self._project, **self._consent)
                )
                return live.current, f"definitions changed: {len(changes)}"
            except (Invalid, NeedsConsent) as error:
                self._refusal = error
            finally:
                paused.close()
        catalog = await persist("read the definitions", live.catch_up)
        if not (catalog.flows or catalog.webhooks):
            raise self._refusal
        cause = "; ".join(str(self._refusal).splitlines())[:_LONGEST_CAUSE]
        if missing := self._missing_code(catalog):
            self.lacks_the_code = True
            cause += f". No runner is started, since this may be the wrong folder: {missing}"
        elif _python_steps(catalog):
            cause += ". Steps run with the Python code that is in the folder now"
        self._holdup.set(Trouble(_REFUSED, cause, "mend that, then `tidegate apply`"))
        return catalog, f"NOT APPLIED: {cause}"

    def _missing_code(self, catalog: Catalog) -> Fault | None:
        """Gives a fault if all the code seems missing, as a runner would fail every trigger."""
        faults = list(step_code.missing(catalog.project, self._folder))
        return faults[0] if faults and len(faults) >= _python_steps(catalog) else None

    async def until_in_force(self, log: Log, catalog: Catalog) -> None:
        """If the file was refused, keeps reporting that and returns once a file is applied."""
        if self._refusal is None:
            return
        with self._holdup:
            later = log.follow(streams.DEFINITIONS, catalog.revision, 10, subjects.DEFINITIONS)
            async for entries, _ in later:
                events = (entry.decode() for entry in entries)
                if any(isinstance(e, DefinitionsChanged) and e.by == "file" for e in events):
                    return
