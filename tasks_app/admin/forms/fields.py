"""Form fields for JSON values, which show a secret masked and keep it if the mask is left alone."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal, get_args, get_origin

from django import forms
from django.core.exceptions import ValidationError

from tasks_app.core import typed_json
from tasks_app.core.durations import format_duration, parse_duration
from tasks_app.core.masking import MASK
from tasks_app.core.options import OPTION_NAMES
from tasks_app.engine.database.dialects import as_json
from tasks_app.exceptions import BelfryError
from tasks_app.operations import wording

_EXPECTED = re.compile(
    r"Expected `(?P<type>[^`]+)`(?: (?P<bound>[<>]=?) (?P<number>-?[\d.e+]*\d)|, got `\w+`)?"
)
_QUOTED = r"""(?<!\w)'[^']*'|"[^"]*\""""
_LIMITS = {
    "a list of Concurrency and Rate": 'a list such as [{"size": 10, "per": 1}]',
    "a Concurrency or a Rate": 'written like {"size": 10, "per": 1}',
}
_BOUNDS = {">": "more than", ">=": "at least", "<": "less than", "<=": "at most"}
_TYPES = {
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "bool": "true or false",
    "array": "a list",
    "object": "names with values",
    "null": "empty",
}


@contextmanager
def refusals_as_errors(phrases: Mapping[str, str] = {}) -> Iterator[None]:
    try:
        yield
    except BelfryError as refusal:
        raise ValidationError(in_plain_words(str(refusal), phrases)) from None


def as_labelled(labels: Mapping[str, object]) -> dict[str, str]:
    """For `in_plain_words`: the ways in which refusals name these fields, each with the field's label."""
    return {
        spelling: f"“{label}”"
        for name, label in labels.items()
        for spelling in (f"`{name}`", f"`$.{name}`", *([name] if "_" in name else []))
    }


def in_plain_words(refusal: str, phrases: Mapping[str, str] = {}) -> str:
    """A refusal is written for programmers. Put a form's words in the place of Python's types and names.

    What stands in quotes is the user's own text, and stays.
    """
    options = as_labelled({name: wording.option_label(name) for name in OPTION_NAMES})
    phrases = {**options, **_LIMITS, **phrases}
    known = "|".join(map(re.escape, phrases))
    refusal = re.sub(
        rf"(?<![\w.])(?:{known})(?!\w)|{_QUOTED}", lambda found: phrases.get(found[0], found[0]), refusal
    )

    def expectation(found: re.Match[str]) -> str:
        if found["bound"]:
            return f"it must be {_BOUNDS[found['bound']]} {float(found['number']):,.10g}"
        return f"it must be {' or '.join(_TYPES.get(name, name) for name in found['type'].split(' | '))}"

    plain = _EXPECTED.sub(expectation, refusal)
    return re.sub(r" - at (?:`\$\.?([^`]*)`)?", r", at \1", plain)


def unmasked(typed: Any, stored: Any, shown: Any) -> Any:
    """Put the stored secrets back wherever the typed value still has the mask that it was shown with."""
    if as_json(typed) == as_json(shown):
        return stored
    if typed == MASK:
        raise ValidationError("A masked value cannot be moved to another place. Type it again.")
    if isinstance(typed, dict):
        before, seen = (stored, shown) if isinstance(shown, dict) else ({}, {})
        return {key: unmasked(item, before.get(key), seen.get(key)) for key, item in typed.items()}
    if isinstance(typed, list):
        # An item may have moved, so it keeps its secrets only if it is unchanged.
        untouched = list(zip(stored, shown, strict=True)) if isinstance(shown, list) else []
        items = []
        for item in typed:
            origin = next((pair for pair in untouched if as_json(pair[1]) == as_json(item)), None)
            if origin:
                untouched.remove(origin)
            items.append(unmasked(item, *origin or (None, None)))
        return items
    return typed


def restored(typed: Any, stored: Any, shown: Any) -> Any:
    """As `unmasked`, for a value that was shown with masks inside its texts too."""
    value = unmasked(typed, stored, shown)
    # A mask inside a text is put back only with the whole text, so one that is left over was edited.
    if shown != stored and as_json(value).count(MASK) > as_json(stored).count(MASK):
        raise ValidationError("A text that holds a masked secret has changed. Type it again in full.")
    return value


def show_by_choice(form: forms.Form, chooser: str, fields: Mapping[str, Sequence[str]]) -> None:
    """Have the page show each of these fields only with its choices. What is out of sight does not count.

    A field that depends on several choosers needs the consent of each.
    """
    data = form.data = form.data.copy()  # type: ignore[attr-defined]
    chosen = fields.get(form[chooser].data, ())
    for name in {name for names in fields.values() for name in names}:
        field = vars(form.fields[name])
        own = {form.add_prefix(chooser): [key for key, names in fields.items() if name in names]}
        field["shown_for"] = json.dumps(json.loads(field.get("shown_for", "{}")) | own)
        if name not in chosen:
            data.pop(form.add_prefix(name), None)


def text_area(rows: int = 2, **attributes: str) -> forms.Textarea:
    return forms.Textarea({"rows": rows, "class": "code", "spellcheck": "false", **attributes})


class Text(forms.CharField):
    def to_python(self, value: Any) -> str:
        return str(super().to_python(value)).replace("\r\n", "\n")


class Structured(forms.Field):
    """A value that is typed as text. The initial value is the value itself."""

    hint = "As JSON."
    widget = text_area()

    def write(self, value: Any) -> str:
        return json.dumps(value, indent=2, ensure_ascii=False)

    def read(self, text: str) -> Any:
        try:
            return typed_json.decode(text) if text.strip() else None
        except (ValueError, RecursionError) as error:
            raise ValidationError(f"{str(error).removesuffix('.')}.") from None

    def bound_data(self, data: Any, initial: Any) -> Any:
        return _Typed(data or "")

    def prepare_value(self, value: Any) -> str:
        return value if isinstance(value, _Typed) else "" if value is None else self.write(value)

    def to_python(self, value: Any) -> Any:
        with refusals_as_errors():
            return self.read((value or "").replace("\r\n", "\n"))


class _Typed(str):
    pass


class Lines(Structured):
    hint = "One on each line."

    def write(self, value: list[str]) -> str:
        return "\n".join(value)

    def read(self, text: str) -> list[str]:
        return [line.strip() for line in text.split("\n") if line.strip()]


class Pairs(Lines):
    hint = "One NAME=value on each line."

    def write(self, value: Any) -> str:
        return "\n".join(f"{name}={item}" for name, item in value.items())

    def read(self, text: str) -> Any:
        pairs = [line.partition("=") for line in super().read(text)]
        if bad := [name for name, equals, _ in pairs if not equals]:
            raise ValidationError(f"Write each line as NAME=value, unlike {bad[0]!r:.80}.")
        if bad := [name for name, _, _ in pairs if len(name.split()) != 1]:
            raise ValidationError(f"A name is one word, unlike {bad[0]!r:.80}. Write A=1, with no “export”.")
        uses = Counter(name.strip() for name, _, _ in pairs)
        if bad := [name for name, times in uses.items() if times > 1]:
            raise ValidationError(f"The name {bad[0]!r:.80} is there twice, and can have only one value.")
        return {name.strip(): value.strip() for name, _, value in pairs}


class Seconds(Structured):
    widget: Any = forms.TextInput

    def write(self, value: float) -> str:
        return format_duration(timedelta(seconds=value)) if value else "0"

    def read(self, text: str) -> float | None:
        if text.strip() in ("", "0"):
            return 0 if text.strip() else None
        return parse_duration(text).total_seconds()


def field_for(kind: Any, value: Any, *, multiline: bool = False, **common: Any) -> forms.Field:
    """The plainest field that fits the type and can show the present value without changing it."""
    if kind is str:
        widget = text_area(3) if multiline or "\n" in (value or "") else None
        return Text(widget=widget, strip=widget is None and (value or "") == (value or "").strip(), **common)
    if kind is bool:
        return forms.BooleanField(required=False, label=common["label"], help_text=common["help_text"])
    if kind in (int, float) and value != MASK:
        return (forms.IntegerField if kind is int else forms.FloatField)(**common)
    if get_origin(kind) is Literal and all(isinstance(each, str) for each in get_args(kind)):
        return forms.ChoiceField(choices=[(each, each) for each in get_args(kind)], **common)
    plain = {list[str]: Lines, dict[str, str]: Pairs}.get(kind)
    field = (plain if plain and (not value or _survives(plain(), value)) else Structured)(**common)
    field.help_text = f"{field.help_text} {field.hint}"
    return field


def _survives(field: Structured, value: Any) -> bool:
    try:
        return value != MASK and bool(field.read(field.write(value)) == value)
    except ValidationError:
        return False
