"""Finding which of a table's columns play each role."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from spar.data.parts import slot_of
from spar.errors import BadInput, listed

Synonyms = Mapping[str, Sequence[str]]

_NUMBERED = re.compile(r"[_.\[]?(\d+)\]?")


class MissingColumns(BadInput):
    """The table is of another kind, or its columns have other names."""


@dataclass(frozen=True)
class Wanted:
    path: Path
    required: Collection[str]
    optional: Collection[str]
    mapping: Mapping[str, str]
    synonyms: Synonyms
    parts: Sequence[str]
    """The names of the observation's parts. With no column for the observation as a whole, theirs fill that role."""

    def found(self, header: list[str]) -> dict[str, list[int]]:
        names = list(map(_plain, header))
        places = {role: self._indices(role, names) for role in (*self.required, *self.optional)}
        # A column that the user has mapped does not also take the role that its name suggests, unless that is required.
        taken = {at for role in self.mapping for at in places.get(role, ())}
        stated = {*self.mapping, *self.required, "position"}
        return {role: own for role, own in places.items() if own and (role in stated or taken.isdisjoint(own))}

    def places(self, header: list[str]) -> dict[str, list[int]]:
        places, names = self.found(header), list(map(_plain, header))
        if missing := [self.mapping.get(role, role) for role in {*self.required, *self.mapping} - places.keys()]:
            raise MissingColumns(
                f"{self.path} lacks the column {', '.join(sorted(missing))}. It has: {listed(header)}. "
                "Map names with --column ROLE=NAME."
            )
        for position in (position for own in places.values() for position in own if names.count(names[position]) > 1):
            raise BadInput(f"{self.path} has more than one column {header[position]}.")
        return places

    def _indices(self, role: str, names: list[str]) -> list[int]:
        if role in self.mapping:
            groups = [
                [at for at, name in enumerate(names) if name == wanted or fnmatchcase(name, wanted)]
                for wanted in map(_plain, self.mapping[role].split(","))
            ]
            for found in ([re.fullmatch(r"(.*?)(\d+)\]?", names[at]) for at in group] for group in groups):
                numbers = [int(match[2]) for match in found if match and found[0] and match[1] == found[0][1]]
                if len(numbers) == len(found) and numbers != sorted(numbers):
                    raise BadInput(f"{self.path}: the numbered columns of {role} are out of order. List them by name.")
            return [at for group in groups for at in group] if all(groups) else []
        for wanted in map(_plain, (role, *self.synonyms.get(role, ()))):
            if wanted in names:
                return [names.index(wanted)]
            numbered = (name.startswith(wanted) and _NUMBERED.fullmatch(name, len(wanted)) for name in names)
            if parts := sorted((int(match[1]), at) for at, match in enumerate(numbered) if match):
                return [at for _, at in parts]
        if role != "observation":
            return []
        named = [at for at, name in enumerate(names) if slot_of(name, self.parts, prefixed=False)]
        return named or [at for at, name in enumerate(names) if name.startswith(("observation.", "obs."))]


def _plain(name: str) -> str:
    return name.strip().lower().replace(" ", "_")
