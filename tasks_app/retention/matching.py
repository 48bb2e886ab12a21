"""Whether stored text holds a value, in whichever way a serializer, a `repr` or a URL has written it."""

import re
from base64 import b64decode
from collections.abc import Iterator
from unicodedata import normalize
from urllib.parse import unquote

from tasks_app.exceptions import InvalidInput

FEWEST_CHARACTERS = 5
MOST_CHARACTERS = 1000
# A traceback that quotes JSON, inside a report that is JSON, inside an ending that is JSON, has four layers.
MOST_LAYERS = 6

_BASE64 = re.compile(r"[A-Za-z0-9+/]{10,}={0,2}")
_ESCAPE = re.compile(
    r"(?P<units>(?:\\u[0-9a-fA-F]{4})+)|(?P<bytes>(?:\\x[0-9a-fA-F]{2})+)|\\(?P<single>[\\\"'/nrt])"
)
# A letter or digit goes on with the text, also across the signs that join the parts of an address or an id.
# So it does across the apostrophe of o'brien, but not across the quote that opens Python's bytes.
_AS_A_WHOLE = r"(?<![^\W_])(?<![^\W_][._-])(?<![^\W_b]['\u2019]){}(?![._-]?[^\W_])"
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}


class Wanted:
    """Text to look for, in any case. With `partial`, a longer word that includes it counts too."""

    def __init__(self, text: object, *, partial: bool = False) -> None:
        # No message repeats the text, since errors are logged.
        if not isinstance(text, str):
            raise InvalidInput(f"The value to erase must be text, not {type(text).__name__}.")
        if len(text) > MOST_CHARACTERS:
            raise InvalidInput(f"The text to erase has more than {MOST_CHARACTERS:,} characters.")
        if sum(map(str.isalnum, text)) < FEWEST_CHARACTERS:
            raise InvalidInput(
                f"The text to erase needs at least {FEWEST_CHARACTERS} letters or digits. "
                "A shorter one would be found in records that have nothing to do with it."
            )
        self._folded = _folded(text.strip())
        self._pattern = re.compile(("{}" if partial else _AS_A_WHOLE).format(re.escape(self._folded)))

    def may_be_in(self, stored: str) -> bool:
        """Whether it occurs at all, if only as `ann@example.com` does in `joann@example.com`."""
        return any(self._folded in _folded(reading) for reading in readings(stored))

    def is_in(self, stored: str) -> bool:
        return any(self._pattern.search(_folded(reading)) for reading in readings(stored))


def readings(text: str, layers: int = MOST_LAYERS) -> Iterator[str]:
    """Yield the text, and what is under each layer of its encodings."""
    yield text
    if not layers:
        return
    if (plain := _ESCAPE.sub(_unescaped, text)) != text:
        yield from readings(plain, layers - 1)
        return
    if (plain := unquote(text)) != text:
        yield plain
    if found := [b64decode(each) for each in _BASE64.findall(text) if len(each) % 4 == 0]:
        # Pickle and MessagePack write a string as UTF-8, between bytes that are not.
        yield from readings(b"\n".join(found).decode(errors="replace"), layers - 1)


def _folded(text: str) -> str:
    """An accent is one code point or two, and a query string has a plus for a space."""
    return normalize("NFKC", text).casefold().replace("+", " ")


def _unescaped(escape: re.Match[str]) -> str:
    if units := escape["units"]:
        return bytes.fromhex(units.replace("\\u", "")).decode("utf-16-be", errors="replace")
    if single := escape["single"]:
        return _CONTROLS.get(single, single)
    raw = bytes.fromhex(escape["bytes"].replace("\\x", ""))
    try:
        return raw.decode()  # From the `repr` of bytes.
    except UnicodeDecodeError:
        return raw.decode("latin-1")  # In YAML, the same escape is a code point.
