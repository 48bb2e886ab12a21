"""Text as `encrypt=True` stores it: a Fernet token in a JSON object, which fits columns of JSON and of text.

A value is encrypted as soon as it has become text, and decrypted only by the code that needs it. Whatever
merely carries or shows values, such as settling, pages and mail, so never holds anything readable.
"""

import re
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any, overload

import msgspec

from tasks_app import conf
from tasks_app.exceptions import MissingKey

if TYPE_CHECKING:
    from cryptography.fernet import MultiFernet

SETTING = "SCHEDULER_ENCRYPTION_KEYS"
MARKER = "__encrypted__"
PREFIX = f'{{"{MARKER}":"'
PLACEHOLDER = "(encrypted)"  # What people see in the place of a text.
IN_OPTIONS = '"encrypt":true'  # What the stored options of an encrypted task contain.

NO_KEYS = f"encrypt=True needs a key in {SETTING}, and this process has none."
OTHER_KEY = f"It was encrypted with a key that is not in this process's {SETTING}."
NOT_INSTALLED = f"{SETTING} needs cryptography: pip install 'django-belfry[encryption]'"

_TOKEN = r"gAAAAA[A-Za-z0-9_=-]+"  # Fernet's version and the first bytes of its time are always the same.
_WHOLE = re.compile(rf'{re.escape(PREFIX)}({_TOKEN})"}}')
_WITHIN = re.compile(rf'({MARKER}\\*": ?\\*")({_TOKEN})')  # Also in JSON that other JSON holds as a string.


def require_keys() -> None:
    """Raise MissingKey if this process cannot encrypt."""
    _cipher()


def is_encrypted(text: str) -> bool:
    return text.startswith(PREFIX) and _WHOLE.fullmatch(text) is not None


def encrypt(text: str) -> str:
    return f'{PREFIX}{_cipher().encrypt(text.encode()).decode()}"}}'


def encrypt_once(text: str) -> str:
    """For text that may have come from the database, as the arguments of a task that is retried do."""
    return text if is_encrypted(text) else encrypt(text)


@overload
def decrypt(text: str) -> str: ...
@overload
def decrypt(text: None) -> None: ...
def decrypt(text: str | None) -> str | None:
    """Return what was encrypted, and any other text as it is. Raise MissingKey if no key fits.

    Give it only what belongs to an encrypted task. Or whoever has copied a token from a backup could have it
    decrypted, by passing it to any task that shows its arguments.
    """
    if not (text and (found := _WHOLE.fullmatch(text))):
        return text
    if (clear := _decrypted(found[1], _cipher())) is None:
        raise MissingKey(OTHER_KEY)
    return clear


def encrypt_value(value: Any) -> dict[str, str]:
    """Like `encrypt`, from one JSON value to another."""
    return {MARKER: _cipher().encrypt(msgspec.json.encode(value)).decode()}


def decrypt_value(value: Any) -> Any:
    """Like `decrypt`, from one JSON value to another."""
    if isinstance(value, dict) and MARKER in value and is_encrypted(text := f'{PREFIX}{value[MARKER]}"}}'):
        return msgspec.json.decode(decrypt(text))
    return value


def decrypt_if_possible(text: str | None) -> str | None:
    try:
        return decrypt(text)
    except MissingKey:
        return PLACEHOLDER


def shown(text: str | None) -> str | None:
    """Return a log or output for people, to whom a token would say nothing."""
    return PLACEHOLDER if text and is_encrypted(text) else text


def readable_parts(stored: str) -> tuple[list[str], bool]:
    """Return what this process can decrypt of all the tokens in a column's text, and whether that is all.

    This is for an erasure, which shows none of it.
    """
    parts, is_all = [], True
    for _, token in _WITHIN.findall(stored):
        clear = None
        with suppress(MissingKey):
            clear = _decrypted(token, _cipher())
        within, is_all_within = ([], False) if clear is None else readable_parts(clear)
        parts += [*filter(None, [clear]), *within]
        is_all &= is_all_within
    return parts, is_all


def reencrypt(stored: str) -> tuple[str, int]:
    """Return a column's text with all its tokens under the first key, and how many of them no key fits."""
    every_key, first_key, unreadable = _cipher(), _cipher_of((conf.ENCRYPTION_KEYS.value[0],)), 0

    def renewed(found: re.Match[str]) -> str:
        nonlocal unreadable
        if (clear := _decrypted(found[2], every_key)) is None:
            unreadable += 1
            return found[0]
        within = _WITHIN.sub(renewed, clear)  # A step's record may hold the traceback of a child.
        if within == clear and _decrypted(found[2], first_key) is not None:
            return found[0]
        return found[1] + first_key.encrypt(within.encode()).decode()

    return _WITHIN.sub(renewed, stored), unreadable


def _decrypted(token: str, cipher: "MultiFernet") -> str | None:
    from cryptography.fernet import InvalidToken

    try:
        return cipher.decrypt(token).decode()
    except InvalidToken:
        return None


def _cipher() -> "MultiFernet":
    try:
        return _cipher_of(tuple(conf.ENCRYPTION_KEYS.value))
    except conf.InvalidSetting as error:
        raise MissingKey(str(error)) from None


@lru_cache(maxsize=8)
def _cipher_of(keys: tuple[str, ...]) -> "MultiFernet":
    if not keys:
        raise MissingKey(NO_KEYS)
    try:
        from cryptography.fernet import Fernet, MultiFernet
    except ImportError:
        raise MissingKey(NOT_INSTALLED) from None
    ciphers = []
    for number, key in enumerate(keys, 1):
        try:
            ciphers.append(Fernet(key))
        except ValueError:
            raise MissingKey(
                f"Key {number} in {SETTING} is no Fernet key, which is 32 bytes in URL-safe base64."
            ) from None
    return MultiFernet(ciphers)
