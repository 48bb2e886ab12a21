"""Looking for a value in the whole database, as somebody could who has a backup of it."""

import base64
import bz2
import json
import lzma
import re
import zlib
from contextlib import suppress

from cryptography.fernet import Fernet, InvalidToken
from django.db import connection

DEPTH = 4  # How many encodings may lie around one another.
_BASE64 = re.compile(rb"[A-Za-z0-9+/_-]{12,}")
_ESCAPE = re.compile(rb'(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]')
_TOKEN = re.compile(rb"gAAAAA[\w=-]+")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def places_that_hold(text):
    """Return "table.column" for each column that holds the text, also escaped, compressed or in base64."""
    wanted = text.encode()
    return {place for place, value in _all_values() if any(wanted in each for each in _layers(value, DEPTH))}


def places_that_need(key):
    """Return "table.column" for each column that has a token under this encryption key."""
    places, cipher = set(), Fernet(key)
    for place, value in _all_values():
        for token in _TOKEN.findall(value):
            with suppress(InvalidToken):
                cipher.decrypt(token)
                places.add(place)
    return places


def matches(pattern):
    """Like that, for many texts in one pass over large tables. Return each "table.column" with its match."""
    return {
        (place, found.decode())
        for place, value in set(_all_values(str | bytes | memoryview | dict | list))
        for layer in _layers(value, DEPTH)
        for found in re.findall(pattern.encode(), layer)
    }


def _all_values(of_type=object):
    with connection.cursor() as cursor:
        for table in connection.introspection.table_names(cursor):
            cursor.execute(f"SELECT * FROM {connection.ops.quote_name(table)}")
            places = [f"{table}.{column[0]}" for column in cursor.description]
            for row in cursor.fetchall():
                for place, value in zip(places, row, strict=True):
                    if value is not None and isinstance(value, of_type):
                        yield (
                            place,
                            bytes(value) if isinstance(value, bytes | memoryview) else str(value).encode(),
                        )


def _layers(value, depth):
    yield value
    if depth:
        for each in _decoded(value):
            yield from _layers(each, depth - 1)


def _decoded(value):
    """Yield whatever one layer of encoding might hide."""
    if (unescaped := _ESCAPE.sub(_unescaped, value)) != value:
        yield unescaped
    for found in _BASE64.findall(value):
        with suppress(ValueError):
            yield base64.b64decode(found.translate(_URL_SAFE) + b"==")
    for decompress in _inflated, bz2.decompress, lzma.decompress:
        with suppress(zlib.error, lzma.LZMAError, OSError, ValueError):
            yield decompress(value)


def _unescaped(escape):
    return json.loads(b'"' + escape[0] + b'"').encode(errors="replace")


def _inflated(value):
    return zlib.decompress(value, wbits=zlib.MAX_WBITS | 32)  # With zlib's header or gzip's.
