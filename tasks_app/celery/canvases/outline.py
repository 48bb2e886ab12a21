"""Reading from signatures which calls a canvas will send, and in which order."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tasks_app.celery.canvases.sharing import is_reference

Signature = Mapping[str, Any]


class Planned(NamedTuple):
    """The columns of a `CanvasPart`."""

    external_id: str
    type: str | None = None
    follows: str | None = None
    chord: str | None = None
    position: int | None = None
    is_errback: bool = False
    went_to_broker: bool = False
    nested_header: str | None = None


class Outline:
    """Collects the parts that it is shown. It leaves out errbacks, and callbacks that have no id yet."""

    def __init__(self) -> None:
        self.parts: list[Planned] = []
        # The bodies of the chords that these parts are members of, by the id of the chord's group.
        self.bodies: dict[str, Signature] = {}

    def add_call(self, headers: Mapping[str, Any], canvas: Mapping[str, Any], follows: str | None) -> None:
        """Add a message, and what it carries. What it only refers to has been outlined before."""
        call_id = str(headers["id"])
        chord = _text(headers.get("group")) if canvas.get("chord") else None
        position = headers.get("group_index") if chord else None
        self.parts.append(Planned(call_id, headers["task"], follows, chord, position))
        self._add_followers(call_id, chord, canvas.get("chord"), canvas.get("chain"), canvas.get("callbacks"))

    def add(self, signature: Signature, follows: str | None, member_of: str | None = None) -> str | None:
        """Add a signature of any kind. Return the id that the next link follows."""
        options, kind = signature.get("options") or {}, signature.get("subtask_type")
        # Celery also gives a chord's body the id of the group, though it is no member.
        chord = member_of or (_text(options.get("group_id")) if options.get("chord") else None)
        last = _text(options.get("task_id"))
        if kind == "chain":
            links, last = _each(signature["kwargs"]["tasks"]), follows
            for index, link in enumerate(links, 1):
                last = self.add(link, last, member_of if index == len(links) else None)
        elif kind == "group":
            last = self._add_group(signature["kwargs"]["tasks"], last, follows, member_of)
        elif kind == "chord":
            last = self._add_chord(signature["kwargs"], last, follows, member_of)
        elif last:
            position = options.get("group_index") if chord else None
            self.parts.append(Planned(last, signature["task"], follows, chord, position))
        last = last or follows
        body = None if member_of else options.get("chord")
        self._add_followers(last, chord, body, options.get("chain"), options.get("link"))
        return last

    def _add_chord(
        self, kwargs: Mapping[str, Any], own_id: str | None, follows: str | None, member_of: str | None
    ) -> str | None:
        members, group_id = kwargs["header"], own_id
        if isinstance(members, dict) and members.get("subtask_type") == "group":
            members, group_id = members["kwargs"]["tasks"], _text(members["options"].get("task_id")) or own_id
        # An unfrozen chord has no id yet. It is outlined when it is sent.
        if not (group_id and kwargs.get("body")):
            return follows
        self._add_group(members, group_id, follows, group_id)
        return self.add(kwargs["body"], group_id, member_of)

    def _add_group(
        self, members: Any, group_id: str | None, follows: str | None, member_of: str | None
    ) -> str | None:
        ends = [self.add(member, follows, member_of) for member in _each(members)]
        if group_id:
            self.parts.append(Planned(group_id, follows=follows))
        return ends[-1] if ends else follows

    def _add_followers(self, last: str | None, chord: str | None, body: Any, chain: Any, links: Any) -> None:
        for link in _each(links):
            self.add(link, last)
        for link in reversed(_each(chain)):
            last = self.add(link, last)
        if chord and _each(body) and chord not in self.bodies:
            self.bodies[chord] = body
            self.add(body, chord)


def _each(value: Signature | Iterable[Signature] | None) -> list[Any]:
    if not value or is_reference(value):
        return []
    return [value] if isinstance(value, dict) else [each for each in value if isinstance(each, dict)]


def _text(an_id: object) -> str | None:
    return None if an_id is None else str(an_id)
