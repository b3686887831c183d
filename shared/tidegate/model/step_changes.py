"""Tells what a change to a flow's steps means for a trigger that has done some of them."""

from collections.abc import Collection

from msgspec.structs import replace

from tidegate.project.definitions import Flow, Step


class StepChanges:
    def __init__(self, old: Flow, new: Flow) -> None:
        before, after = _by_identity(old), _by_identity(new)
        self._before, self._after = before, after
        self._old, self._new = list(before), list(after)
        self._named = {step.name for step in new.steps}
        self.removed_pauses = old.pauses - new.pauses
        self.kept_pauses = old.pauses & new.pauses
        self._gone, self._come = before.keys() - after.keys(), after.keys() - before.keys()
        # Equal steps are numbered, so adding or removing one can give its identity to another.
        left = [step for identity, step in before.items() if after.get(identity) != step]
        arrived = [step for identity, step in after.items() if before.get(identity) != step]
        self._shifted = {
            identity
            for identity in (before.keys() & after.keys()) - self._named
            if before[identity] != after[identity]
            and (before[identity] in arrived or after[identity] in left)
        }

    @property
    def matter(self) -> bool:
        """If this is false, no trigger need be looked at."""
        moved = any(self._overtaking(pause) for pause in self.kept_pauses)
        return bool(self.removed_pauses or self._shifted or (self._gone and self._come) or moved)

    def up_to(self, pause: str) -> list[str]:
        """Returns the steps that a trigger in this pause is taken to have done."""
        return self._old[: self._old.index(pause)]

    def _behind(self, pause: str | None) -> set[str]:
        return set(self._new[: self._new.index(pause)]) if pause in self._new else set()

    def _overtaking(self, pause: str) -> set[str]:
        """Returns the steps that have moved from after this pause to before it."""
        behind, ahead = self._behind(pause), self._old[self._old.index(pause) :]
        still_ahead = [step for identity, step in self._after.items() if identity not in behind]
        moved = behind.intersection(ahead)
        return {n for n in moved if n not in self._shifted or self._before[n] not in still_ahead}

    def at_risk(self, done: Collection[str], pause: str | None) -> set[str]:
        """Returns the steps that a trigger with this journal and pause may repeat or leave out."""
        risks = self._shifted.intersection(done)
        # A new step before the pause is passed over, which matters only if its result can be named.
        if self._come - (self._behind(pause) - self._named):
            risks |= self._gone.intersection(done)
        if pause in self.kept_pauses:
            risks |= self._overtaking(pause).difference(done)
        return risks


def _by_identity(flow: Flow) -> dict[str, Step]:
    steps = (replace(step, name=None) for step in flow.steps)
    return dict(zip(flow.identities, steps, strict=True))
