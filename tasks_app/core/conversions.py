"""Values that JSON cannot hold, stored as plain JSON and brought back as their annotation says."""

import dataclasses
from contextlib import suppress
from datetime import datetime
from functools import partial, reduce
from typing import Any

import msgspec
from msgspec import inspect as types

from tasks_app.core import codec
from tasks_app.core.masking import is_secret_name
from tasks_app.exceptions import InvalidInput

_BEYOND_JSON = (
    *(types.DateTimeType, types.DateType, types.TimeType, types.TimeDeltaType),
    *(types.UUIDType, types.DecimalType, types.EnumType),
    *(types.TupleType, types.VarTupleType, types.NamedTupleType, types.SetType, types.FrozenSetType),
    *(types.DataclassType, types.StructType),
)


class Conversion:
    """Between the values of one annotation and their stored form."""

    def __init__(self, annotation: Any) -> None:
        self._decode = msgspec.json.Decoder(annotation, dec_hook=_load_model).decode
        self._kind = types.type_info(annotation)

    @classmethod
    def of(cls, annotation: Any) -> "Conversion | None":
        """Return None if JSON holds such values, or could not tell which type is meant."""
        try:
            return cls(annotation) if _is_beyond_json(types.type_info(annotation), set()) else None
        except TypeError:
            return None

    def load(self, stored: Any) -> Any:
        """What was stored before the annotation was written may not fit it, and then stays as it is."""
        try:
            return self._read(stored)
        except msgspec.ValidationError:
            return stored

    def dump(self, value: Any, place: str) -> Any:
        """Return the stored form of a value that fits the annotation. It may be in that form already."""
        try:
            stored = codec.decode(_encode(value))
            back = self._read(stored)
        except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
            raise InvalidInput(f"{place} does not fit its annotation: {str(error).rstrip('.')}.") from None
        if not _is_alike(value, back):
            raise InvalidInput(
                f"{place} would not come back the same: it, or a part of it, is not of the annotated type."
            )
        return _reshaped(self._kind, stored, by_name=True)

    def _read(self, stored: Any) -> Any:
        try:
            return self._decode(msgspec.json.encode(stored))
        except msgspec.ValidationError:
            return self._decode(msgspec.json.encode(_reshaped(self._kind, stored, by_name=False)))


def _reshaped(kind: types.Type | None, value: Any, *, by_name: bool) -> Any:
    """Turn named tuples into objects, or back into lists. Only by its name can a secret be masked."""
    if not isinstance(value, list | dict):
        return value
    inner = partial(_reshaped, by_name=by_name)
    match kind, value:
        case types.Metadata(type=part), _:
            return inner(part, value)
        case types.UnionType(types=parts), _:
            return reduce(lambda shaped, part: inner(part, shaped), parts, value)
        case types.NamedTupleType(fields=fields), list() if len(value) <= len(fields):
            named = {f.name: inner(f.type, item) for f, item in zip(fields, value, strict=False)}
            return named if by_name and any(map(is_secret_name, named)) else [*named.values()]
        case types.NamedTupleType(fields=fields), dict() if value.keys() == {
            f.name for f in fields[: len(value)]
        }:
            return value if by_name else [inner(f.type, value[f.name]) for f in fields[: len(value)]]
        case types.CollectionType(item_type=part), list():
            return [inner(part, item) for item in value]
        case types.TupleType(item_types=parts), list() if len(parts) == len(value):
            return list(map(inner, parts, value))
        case types.DictType(value_type=part), dict():
            return {key: inner(part, item) for key, item in value.items()}
        case (
            (
                types.DataclassType(fields=fields)
                | types.StructType(fields=fields)
                | types.TypedDictType(fields=fields)
            ),
            dict(),
        ):
            kinds = {f.encode_name: f.type for f in fields}
            return {key: inner(kinds.get(key), item) for key, item in value.items()}
    return value


def is_plain(value: object) -> bool:
    with suppress(TypeError, ValueError, RecursionError, msgspec.MsgspecError):
        return bool(codec.decode(msgspec.json.encode(value)) == value)
    return False


def canonical(value: object) -> bytes:
    """Return the same bytes for equal arguments, in every process."""
    try:
        return _encode_sorted(value)
    except TypeError:  # A set whose members have no order, or a mapping whose keys are not text.
        return _encode_sorted(_in_order(value))


def _in_order(value: Any) -> object:
    if isinstance(value, set | frozenset):
        return sorted(map(canonical, value))
    if isinstance(value, list | tuple):
        return [canonical(each) for each in value]
    if isinstance(value, dict):
        return sorted(map(canonical, value.items()))
    return _in_order(fields_of(value) or {})


def fields_of(value: Any) -> dict[str, object] | None:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    return dict(value) if _is_model(type(value)) else None


def _is_beyond_json(kind: types.Type, seen: set[int]) -> bool:
    match kind:
        case types.CustomType(cls=cls):
            return _is_model(cls)
        case types.DictType(key_type=types.IntType() | types.FloatType()):
            return True
        case types.DictType():
            parts = [kind.key_type, kind.value_type]
        case types.ListType():
            parts = [kind.item_type]
        case types.UnionType():
            parts = list(kind.types)
        case types.Metadata():
            parts = [kind.type]
        case types.TypedDictType() if id(kind) not in seen:
            seen.add(id(kind))
            parts = [field.type for field in kind.fields]
        case _:
            return isinstance(kind, _BEYOND_JSON)
    return any(_is_beyond_json(part, seen) for part in parts)


def _is_alike(given: Any, back: Any) -> bool:
    if isinstance(given, datetime):
        # In the hour that repeats, a time equals none in another zone, and only the offset is stored.
        return isinstance(back, datetime) and given.isoformat() == back.isoformat()
    if given == back or (back is not None and is_plain(given)):
        return True
    if isinstance(given, list | tuple) and isinstance(back, list | tuple):
        is_in_kind = isinstance(given, list) or isinstance(back, tuple)
        return is_in_kind and len(given) == len(back) and all(map(_is_alike, given, back))
    if isinstance(given, list) and isinstance(back, set | frozenset):
        return all(each in back for each in given)
    if isinstance(given, dict) and isinstance(back, dict):
        same_keys = len(given) == len(back) and all(map(_is_alike, given, back))
        return same_keys and all(map(_is_alike, given.values(), back.values()))
    fields = fields_of(given) if type(given) is type(back) else None
    return fields is not None and _is_alike(fields, fields_of(back))


def _is_model(cls: type) -> bool:
    """Whether it is pydantic's, which need not be installed."""
    return hasattr(cls, "model_validate_json")


def _dump_model(value: Any) -> Any:
    if not _is_model(type(value)):
        raise TypeError(f"a value of type {type(value).__name__} cannot be stored. {codec.advice(value)}")
    return value.model_dump(mode="json", by_alias=True, round_trip=True)


def _load_model(cls: Any, stored: Any) -> Any:
    if not _is_model(cls):
        return stored
    try:
        return cls.model_validate_json(msgspec.json.encode(stored))
    except ValueError as error:
        # Its own message has several lines, and repeats the input, which may hold a secret.
        first = error.errors()[0]  # type: ignore[attr-defined]
        raise ValueError(f"{'.'.join(map(str, (cls.__name__, *first['loc'])))}: {first['msg']}") from None


_encode_sorted = msgspec.json.Encoder(
    order="sorted", enc_hook=lambda value: fields_of(value) or repr(value)
).encode
_encode = msgspec.json.Encoder(enc_hook=_dump_model).encode
