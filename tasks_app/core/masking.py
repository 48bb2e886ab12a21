"""Keeping secrets out of what people see: arguments, commands, errors and output.

A secret is known by what introduces it: a name such as `password`, or its place in a URL or a command line.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from heapq import nlargest
from string import ascii_lowercase, ascii_uppercase
from typing import Any

import msgspec

from tasks_app.core import codec, encryption, registry
from tasks_app.core.notation import readable
from tasks_app.exceptions import InvalidInput

MASK = "********"
SHOWN_HEADER = "shown_arguments"
PARAMS_HEADER = "belfry_params"  # On the steps of a job: the parameters of their run.
IN_DATA = True  # As that header's value: the real arguments are gone, and the data is what is shown of them.
# Anything shorter turns up in ordinary text, which masking its repeats would only garble.
SHORTEST_SECRET = 4
MAX_SECRETS = 1000
# How far past a cut the text is searched for the rest of a secret, or for what introduces it.
CUT_MARGIN = 20_000

# Celery's tasks that call another task once for each item.
_MAPS = ("celery.map", "celery.starmap", "celery.chunks")

Span = tuple[int, int]

_WORD = (
    r"passw(?!ordless)|passphrase|secret(?!ar[iy])|token(?!i[sz])|credential|authorization"
    r"|(?:api|private|access|signing|encryption)[-_]?key|(?:alert|ping)_urls"
    rf"|{encryption.MARKER}"  # A token tells a reader nothing.
)
# A key of any other kind, such as `stripe_key`, is taken for a secret.
_PLAIN_KEYS = (
    "blob bucket cache dedup dedupe fair file foreign group idempotency issue limit lock lookup object order "
    "partition primary project public redis routing row s3 shard sort storage unique"
)
_NAMED_KEY = r"(?<=[a-z\d][_-])key" + "".join(f"(?<!{kind}.key)" for kind in _PLAIN_KEYS.split())
_QUALIFIED = r"(?<=[a-z\d][_-])(?:pass|pwd?)\d{0,3}[_-](?!count|rate|through|env)[\w-]{1,40}"  # DB_PASS_PROD
# These are common inside other words, so they count only at the end of a name.
_ENDING = (
    rf"{_QUALIFIED}|(?:(?<!by)(?<!com)pass|pwd|(?<![a-z])(?:pw|auth|(?-i:KEY))|{_NAMED_KEY})(?:_?\d{{1,3}})?"
)
_NAME = rf"(?:(?:{_WORD})[\w-]{{0,40}}|{_ENDING})"
_OPTION = rf"(?<![\w-])--(?!no-)[\w-]{{0,40}}?{_NAME}(?<!-stdin)"
_SAME_COMMAND = r"(?:\\\n|[^\n|;&]){0,200}?"  # A backslash continues the line.
# Programs, and the option that takes their password.
_PROGRAMS = {
    "mysql|mariadb": "-p",
    "login|mongo": "-p(?:=| *+)",
    "redis-cli": "-a ",
    "ldap": "-w ?",
    "sqlcmd|unzip|zip": "-P ?",
}
_INTRODUCTIONS = (
    rf"(?P<query>(?<!&)[?&](?:[\w-]{{0,40}}?{_NAME}|key)=)",
    r"authorization: ?(?:(?:bearer|basic|token) )?",  # HTTP headers
    r"\b(?:x|private)-[\w-]{0,40}(?:token|key|secret): ?",
    rf"{_NAME}=(?!(?<=tokens=)\d+\b|(?<=\bPWD=)/|(?<=OLDPWD=)/)",  # Neither a count nor a shell's directory
    rf"{_OPTION}[ \t]++(?!-)",
    rf"""{_NAME}\\?["']? *+[:=] *+(?=[b\\]?["'])""",  # JSON, a dictionary, or a line of a traceback
    r"""passw(?:or)?d["']: ?(?=\d)""",
    r"passw(?:or)?d: (?=\S++(?:[\r\n]|\Z))",  # YAML
    r"\b(?:password|identified by)\s++(?=')",  # SQL
    *(rf"\b(?:{names}){_SAME_COMMAND} (?-i:{option})" for names, option in _PROGRAMS.items()),
    r"\bsshpass -p ?",
    rf"\becho (?:-n )?+(?={_SAME_COMMAND} \|{_SAME_COMMAND} --password-stdin)",
    rf"\bcurl\b{_SAME_COMMAND} (?:-[a-z]{{0,5}}u ?|--user[ =])[^\s:]{{1,200}}:",
)
# The last is a string inside another, as of JSON in a shell command.
_QUOTED = r""""(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'|\\"(?:[^\\\n]|\\[^"\n])*+\\\""""
_QUOTED_VALUE = rf"""b?(?:{_QUOTED})+[^\s&|;,)}}\]"']*"""
# An ampersand ends a value only in the query of a URL, or as the shell's `&&`.
_BARE_VALUE = r"""(?(query)[^\s&]*|(?:\\ |&(?!&)|[^\s&])*)[^\s&"';]"""
# Compiled when it is first needed, which spares every command several milliseconds.
_INTRODUCED = rf"(?i)(?:{'|'.join(_INTRODUCTIONS)})(?P<secret>{_QUOTED_VALUE}|{_BARE_VALUE})"
_IN_URL = re.compile(r"://[^\s:/@]{0,200}:(?P<secret>[^\s/]{1,500})(?=@)")
_SECRET_NAME = re.compile(rf"{_WORD}|(?:{_ENDING})\Z", re.I)
# A value under such a name tells of a secret without being one, as `token_type="bearer"` does.
_ABOUT_A_SECRET = re.compile(r"(?:type|name|field|file|path|count|length|limit|ttl)$", re.I)
_LONE_OPTION = re.compile(_OPTION, re.I)
_OPTION_WITH_VALUE = re.compile(rf"({_OPTION}=)(.*)", re.I | re.S)
_SHORT_WORD = r"(?:pass|pwd?|auth|key)(?:[\d_-][\w-]{0,44})?"
# The patterns above take a third of a millisecond for each kilobyte, so they are tried only at hints. Every
# introduction and every secret's name has one of these words. They are listed by their rarest character.
_HINT_WORDS = {
    "p": ("pass", "pw"),
    "k": ("key", "token"),
    "c": ("secret", "credential"),
    "u": ("auth",),
    "f": ("identified",),
    "_": ("_urls", encryption.MARKER),
    "/": ("://",),
}
# A search is quickest if its pattern begins with one rare character. So each looks back for the whole word.
_HINT_SEARCHES = {
    rare: re.compile(f"{rare}(?:{'|'.join(f'{word.partition(rare)[2]}(?<=({word}))' for word in words)})")
    for rare, words in _HINT_WORDS.items()
}
_HINT_OF_NAME = re.compile(
    rf"""{_WORD}|_urls|identified|{_SHORT_WORD}\\*+["']? *+[:=]|(?<=[\w-])(?:key|{_SHORT_WORD}\b)"""
)
# In prose, such a word as "secret" introduces nothing. Here, a value follows: after a sign, in SQL, or after
# the end of a JSON key, which may hold any characters.
_HINT_OF_VALUE = re.compile(
    r"""[\w\\-]{0,300}+["']? *+[:=]|(?:password|identified by)(?:\s|\\\w+)++'"""
    r"""|(?:[^"]{0,1000}+(?<=\\)"){0,20}[^"]{0,1000}+" *:"""
)
_HINT_OF_URL = re.compile(r"://[^\s:/@]{0,200}:")
_HINT_OF_OPTION = re.compile(r"-(?<= -)-?[a-z]")
_HINT_OF_PROGRAM = re.compile(rf"(?:{'|'.join(_PROGRAMS)}|sshpass|curl|echo)")
_LONGEST_LEAD = 70  # How far before its hint an introduction may begin.
# Lower case that keeps every position, unlike `str.lower`. What is not ASCII counts as part of a word.
_FOLDING = bytes.maketrans(f"{ascii_uppercase}?".encode(), f"{ascii_lowercase}_".encode())
_PLAIN_WORD = re.compile(r"[A-Za-z][a-z]{,10}|[0-9]{,8}")
_EARLIER_CUT = re.compile(r"\n\[… [\d,]+ \w+ left out …\]\n")


def may_hold_secrets(text: str) -> bool:
    """A quick test of any text, also of JSON. If it says no, there is nothing to mask."""
    return next(hints_in(text), None) is not None


def hints_in(text: str) -> Iterator[int]:
    """Yield, in no order, the positions of the words that may introduce a secret or be the name of one."""
    text = text.encode("ascii", "replace").translate(_FOLDING).decode()
    for rare, search in _HINT_SEARCHES.items():
        # One character is found far faster than a word. Ids, digests and numbers lack most.
        is_possible = rare in text and any(all(map(text.__contains__, each)) for each in _HINT_WORDS[rare])
        for word in search.finditer(text) if is_possible else ():
            if _is_hint(text, position := word.start(word.lastindex or 0)):
                yield position
    searched = 0
    for option in _HINT_OF_OPTION.finditer(text) if "-" in text else ():
        # An escape makes a command in JSON longer than it is.
        start, searched = max(searched, option.start() - 1000), option.start()
        yield from (program.start() for program in _HINT_OF_PROGRAM.finditer(text, start, searched))


def _is_hint(text: str, position: int) -> bool:
    if not _HINT_OF_NAME.match(text, position):
        return bool(_HINT_OF_URL.match(text, position))
    may_be_an_option = "--" in text[max(position - _LONGEST_LEAD, 0) : position]
    return may_be_an_option or bool(_HINT_OF_VALUE.match(text, position))


def masked(value: Any) -> Any:
    """Return a copy of a JSON value to be shown, with every secret in it masked."""
    if isinstance(value, dict):
        return {key: MASK if _is_secret(key, item) else masked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [MASK if _is_value_of_option(value, n) else masked(item) for n, item in enumerate(value)]
    if not isinstance(value, str):
        return value
    option = _OPTION_WITH_VALUE.fullmatch(value)
    return option[1] + MASK if option else _masked_part([], value, 0, len(value))


def masked_value(value: Any, stored_arguments: str = "") -> Any:
    """As `masked`, and wherever it repeats a secret of its own or of the arguments that it came from."""
    secrets = [*secrets_of(msgspec.json.encode(value).decode()), *secrets_of(stored_arguments)]
    return _without(secrets, masked(value)) if secrets else masked(value)


def _without(secrets: Sequence[str], value: Any) -> Any:
    if isinstance(value, dict):
        return {_without(secrets, key): _without(secrets, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without(secrets, item) for item in value]
    if isinstance(value, str):
        return _with_masks(value, 0, len(value), sorted(_repeats(secrets, value, 0, len(value))))
    return MASK if type(value) is int and str(value) in secrets else value


def masked_by_name(value: Any) -> Any:
    """Mask only the values that have a secret's name. A form can put back no mere part of a value."""
    if isinstance(value, dict):
        return {key: MASK if _is_secret(key, item) else masked_by_name(item) for key, item in value.items()}
    if isinstance(value, list):
        return [masked_by_name(item) for item in value]
    return value


def masked_by_position(task_type: str, args: list[Any]) -> list[Any]:
    """Mask the positional arguments of a call, each as if it had been given by name."""
    names = _parameter_names(task_type, len(args))
    return [
        MASK if _is_secret(name, item) else shown
        for name, item, shown in zip(names, args, masked(args), strict=True)
    ]


def masked_text(text: str, stored_arguments: str = "", edge: int | None = None) -> str:
    """Cut a command, an error or output as `codec.storable` does, and mask the secrets in what is left.

    Those of a task's arguments are masked wherever the text repeats them. Pass the whole text: what
    is cut away costs no time, and a secret that the cut splits is still recognised.
    """
    if encryption.is_encrypted(text):
        return encryption.PLACEHOLDER
    return codec.storable(text, edge, partial(_masked_part, secrets_of(stored_arguments)))


def is_untouched(text: str) -> bool:
    """Whether `masked_text` has returned this text as it got it."""
    return MASK not in text and not _EARLIER_CUT.search(text)


def masked_repeats(text: str, stored_arguments: str) -> str:
    """Mask only the secrets of a task's arguments, under whatever name the text repeats them."""
    return _with_masks(text, 0, len(text), sorted(_repeats(secrets_of(stored_arguments), text, 0, len(text))))


def without_repeats(text: str, stored_arguments: str) -> str:
    """Return output or an error to be stored. Pages mask the rest, but will lack the real arguments."""
    if encryption.is_encrypted(text):
        return text
    return codec.storable(text, part=partial(_part_without_repeats, secrets_of(stored_arguments)))


def has_masked_secret(value: Any) -> bool:
    """Whether a mask stands in the place of a secret, as in arguments that were copied from a page."""
    return any(MASK in secret for secret in _secrets_in(value))


def refuse_masks(arguments: Any) -> None:
    if has_masked_secret(arguments):
        raise InvalidInput(f"The arguments have {MASK} in the place of a secret. Give its real value.")


def preview(stored: str, length: int = 256, *, stored_arguments: str = "") -> str:
    """Return the beginning of stored JSON, masked. For a result, give the arguments that it may repeat."""
    if may_hold_secrets(stored[:length]):
        try:
            stored = msgspec.json.encode(masked(codec.decode(stored))).decode()
        except (msgspec.DecodeError, RecursionError):
            return MASK
    if stored_arguments:
        stored = masked_repeats(stored, stored_arguments)
    return stored if len(stored) <= length else stored[:length] + "…"


def shown(task_type: str, data: Any, headers: Any) -> Any:
    """Return the arguments to show, yet to be masked. A caller may have given others, as with `argsrepr`."""
    if not (isinstance(headers, dict) and SHOWN_HEADER in headers):
        return named(task_type, data)
    return data if headers[SHOWN_HEADER] is IN_DATA else headers[SHOWN_HEADER]


def shown_json(task_type: str, data: str, headers: str | None) -> str:
    """As `shown`, from stored JSON to stored JSON."""
    if headers and f'"{SHOWN_HEADER}":' in headers and SHOWN_HEADER in (decoded := codec.decode(headers)):
        chosen = decoded[SHOWN_HEADER]
        return data if chosen is IN_DATA else msgspec.json.encode(chosen).decode()
    return named_json(task_type, data)


def named(task_type: str, data: Any) -> Any:
    """Return a call's data with any arguments that it holds by position under their parameters' names."""
    match data:
        case {"__celery__": {"args": list(args)}, **kwargs} | {"__django__": {"args": list(args)}, **kwargs}:
            return _by_name(task_type, args) | kwargs
        case {"task": str(task), "args": list(args)} if task_type == "belfry.publish_to_celery":
            return data | {"args": _by_name(task, args)}
        case {"task": {"task": str(task)}, "it": list(calls)} if task_type in _MAPS:
            calls = [[item] for item in calls] if task_type == "celery.map" else calls
            return data | {"it": [_by_name(task, args) if type(args) is list else args for args in calls]}
        case {"callback": dict(body)} if task_type == "celery.chord_unlock":
            return data | {"callback": {"task": body.get("task")}}  # It has a whole canvas, by position.
    return data


def editable(task_type: str, data: Any) -> Any:
    """As `named`, in a form that the task still takes. Return None if that would show a secret."""
    shown = named(task_type, data)
    if not task_type.startswith("celery."):
        return shown
    return data if masked(shown) == shown and task_type != "celery.chord_unlock" else None


def arguments_json(task_type: str, data: Any) -> str:
    """A call's data in the form that `masked_text` and `masked_repeats` take."""
    return msgspec.json.encode(named(task_type, data)).decode()


def named_json(task_type: str, stored: str) -> str:
    """As `named`, from stored JSON to stored JSON."""
    if '"args"' in stored:  # Celery's signatures have that key too.
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.encode(named(task_type, codec.decode(stored))).decode()
    return stored


def inputs_json(task_type: str, data: str, headers: str | None) -> str:
    """As `named_json`, with the parameters that a job's step has. A task may repeat the secrets of both."""
    arguments = named_json(task_type, data)
    if headers and f'"{PARAMS_HEADER}":' in headers:
        with suppress(msgspec.DecodeError):
            return f"[{arguments},{msgspec.json.encode(codec.decode(headers).get(PARAMS_HEADER)).decode()}]"
    return arguments


def _parameter_names(task_type: str, count: int) -> list[str]:
    """The parameter that takes each of so many positional arguments. They need not fit the task."""
    names: list[str] = []
    known = registry.lookup(task_type) if count else None
    for parameter in known.signature.parameters.values() if known else ():
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [parameter.name] * count
        elif parameter.kind < parameter.VAR_POSITIONAL:
            names.append(parameter.name)
    return [*names, *["args"] * count][:count]


def _by_name(task_type: str, args: list[Any]) -> dict[Any, Any]:
    if known := registry.lookup(task_type):
        with suppress(InvalidInput):
            return known.name_arguments(args, {})
    names = _parameter_names(task_type, len(args))
    fitting = {name: item for name, item in zip(names, args, strict=True) if name != "args"}
    return fitting | ({"args": args[len(fitting) :]} if args else {})


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def _is_secret(name: str, value: Any) -> bool:
    is_a_count = type(value) is int and name.lower().endswith("tokens")
    is_a_directory = name in ("PWD", "OLDPWD") and str(value).startswith("/")
    return is_secret_name(name) and not (is_a_count or is_a_directory)


def _masked_part(secrets: Sequence[str], text: str, start: int, end: int) -> str:
    low = max(start - CUT_MARGIN, 0)
    introduced = _introduced(text[low : end + CUT_MARGIN])
    spans = [(low + each.start("secret"), low + each.end("secret")) for each in introduced]
    spans += _repeats(secrets, text, start, end)
    spans += _halves(secrets, text, start, end)
    return _with_masks(text, start, end, sorted(spans))


def _part_without_repeats(secrets: Sequence[str], text: str, start: int, end: int) -> str:
    spans = [*_repeats(secrets, text, start, end), *_halves(secrets, text, start, end)]
    return _with_masks(text, start, end, sorted(spans))


def _with_masks(text: str, start: int, end: int, spans: list[Span]) -> str:
    """Return `text[start:end]` with one mask for each run of overlapping spans."""
    pieces: list[str] = []
    for low, high in spans:
        if high > start and low < end:
            if low >= start or not pieces:
                pieces += [text[start:low], MASK]
            start = high
    return "".join([*pieces, text[start:end]])


def _introduced(text: str) -> list[re.Match[str]]:
    """Return what a search of the whole text would find. An introduction begins in the word of its hint."""
    if not (hints := sorted(hints_in(text))):
        return []
    found, match, position = [], re.compile(_INTRODUCED).match, 0
    for hint in hints:
        earliest = max(position, hint - _LONGEST_LEAD)
        position = max(earliest, text.rfind(" ", earliest, hint))
        while position <= hint:
            if introduced := match(text, position):
                found.append(introduced)
            position = introduced.end() if introduced else position + 1
    return [*found, *_IN_URL.finditer(text)]


def _repeats(secrets: Sequence[str], text: str, start: int, end: int) -> Iterator[Span]:
    for secret in secrets:
        is_plain = _PLAIN_WORD.fullmatch(secret)
        position = max(start - len(secret), 0)
        while (found := text.find(secret, position, end + len(secret))) >= 0:
            position = found + len(secret)
            if not (is_plain and _is_inside_a_word(text, found, position)):
                yield found, position


def _is_inside_a_word(text: str, start: int, end: int) -> bool:
    """As "base" is in "database". What follows an escape or an option, as in `\\n`, `%20` or `-p`, is not."""
    is_alike = str.isdigit if text[start].isdigit() else str.isalpha
    before = text[max(start - 3, 0) : start]
    follows_a_sign = before[-2:-1] in ("\\", "-") or before[-3:-2] == "%"
    return is_alike(text[end : end + 1]) or (is_alike(before[-1:]) and not follows_a_sign)


def _halves(secrets: Sequence[str], text: str, start: int, end: int) -> Iterator[Span]:
    """The parts of a secret on either side of an earlier cut. Output is cut as it is captured."""
    if secrets and (cut := _EARLIER_CUT.search(text, max(start - CUT_MARGIN, 0), end + CUT_MARGIN)):
        left, right = cut.span()
        for secret in secrets:
            first = text.find(secret[:SHORTEST_SECRET], max(left - len(secret), 0), left)
            if first >= 0:
                yield first, left
            last = text.rfind(secret[-SHORTEST_SECRET:], right, right + len(secret))
            if last >= 0:
                yield right, last + SHORTEST_SECRET


def secrets_of(stored_arguments: str) -> list[str]:
    """Each secret, also as an exception, JSON and a page show it. If they are too many, the longest."""
    found: set[str] = set()
    if may_hold_secrets(stored_arguments):
        with suppress(msgspec.DecodeError, RecursionError):
            decoded, is_tagged = codec.decode(stored_arguments), '"__type__"' in stored_arguments
            for secret in _secrets_in([decoded, readable(decoded)] if is_tagged else decoded):
                found |= {secret, repr(secret)[1:-1], msgspec.json.encode(secret).decode()[1:-1]}
    return nlargest(MAX_SECRETS, (each for each in found if len(each) >= SHORTEST_SECRET), key=len)


def _secrets_in(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            names_one = _is_secret(key, item) and not _ABOUT_A_SECRET.search(key)
            yield from _secrets_in(item, is_secret or names_one)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _secrets_in(item, is_secret or _is_value_of_option(value, index))
    elif is_secret and type(value) in (str, int):
        yield str(value)
    elif isinstance(value, str):
        if option := _OPTION_WITH_VALUE.fullmatch(value):
            yield option[2]
        for found in _introduced(value):
            yield found["secret"].strip("\"'")
            # What a shell makes of it: the next command may follow with no space, and quotes go.
            yield re.sub(r"""[;|&)].*|["'\\]""", "", found["secret"])


def _is_value_of_option(items: list[Any], index: int) -> bool:
    """As in a program's arguments: ["--password", "hunter2"]."""
    before = items[index - 1] if index else None
    return isinstance(before, str) and bool(_LONE_OPTION.fullmatch(before)) and str(items[index])[:2] != "--"
