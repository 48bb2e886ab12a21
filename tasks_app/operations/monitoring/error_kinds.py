"""Telling whether two errors are cases of one.

They are if their first lines differ only in particulars: numbers, ids and addresses. A status code looks like
any other number, but it says what went wrong, so a 503 and a 404 are of two kinds.
"""

import re
from functools import cache
from http import HTTPStatus

COMPARED_LENGTH = 200
LONGEST_CODE = 5
BLANK = "\0"  # It stands in the place of a particular. No stored error has one.

# A first line with its particulars blanked, and its code if it has one.
ErrorKind = tuple[str, str | None]

_WORD_WITH_DIGIT = r"(?=[\w-]*?\d)[\w-]++(?:[.,:]\d\w*+)*+"
_PARTICULAR = re.compile(
    "|".join(
        [
            r"(?<![:/])/(?!/)[^'\"]*[^'\"),.:;]",  # The path of a file or a URL. A host says who has failed.
            r"(?<![\w.+-])[\w.+-]++@[\w.-]++",  # A mail address
            r"(?<![\w:])(?:[\da-f]{0,4}+:){2,7}[\da-f]{1,4}\b",  # IPv6
            r"\b[a-z]{2,8}+_(?=[a-z]*[A-Z])[A-Za-z]{8,}+\b",  # An id with no digit, such as cus_NffrFeUfNV
            rf"(?<![\w-]){_WORD_WITH_DIGIT}",
        ]
    )
)
_ONLY_AN_ID = re.compile(r"[A-Za-z_-]*+\d[\w-]*+")
_EXCEPTION_NAME = re.compile(r"[\w.]*(?:Error|Exception|Http\d+):")
_BEFORE_A_CODE = (
    rf"http{BLANK}?(?!://)|(?:status|error|exit|return|response)[ _]?code|status|error|errno|winerror|signal"
    r"|returned|responded with|error occurred"
    r"|\w*(?:http|status|response|api|operational)\w*(?:error|exception):"
)
_AFTER_A_CODE = "|".join(["Client Error", "Server Error", *(re.escape(each.phrase) for each in HTTPStatus)])
_PLACE_OF_CODE = re.compile(
    rf"\b(?i:{_BEFORE_A_CODE})[^\w{BLANK}]{{1,4}}{BLANK}|{BLANK}(?=[ :,]+(?:{_AFTER_A_CODE})\b)"
)


class ErrorKinds:
    """A page sorts 10,000 errors that share most of their words, so this looks at each word only once."""

    def __init__(self) -> None:
        self._blanked, self._place_of_code, self._code_in = (
            cache(_blanked),
            cache(_place_of_code),
            cache(_code_in),
        )

    def of(self, error: str) -> ErrorKind:
        line = error[:COMPARED_LENGTH].partition("\n")[0]
        words = line.split()
        wording = " ".join(map(self._blanked, words))
        place = self._place_of_code(wording)
        if len(line) == COMPARED_LENGTH:
            # Where the line was cut depends on the length of its particulars, so its end cannot be compared.
            wording = wording[: COMPARED_LENGTH // 2]
        return wording, self._code_in(words[place[0]], place[1]) if place else None


def _blanked(word: str) -> str:
    if _ONLY_AN_ID.fullmatch(word):  # Most particulars are such, and this is the quicker test.
        return BLANK
    return word if _EXCEPTION_NAME.fullmatch(word) else _PARTICULAR.sub(BLANK, word)


def _place_of_code(wording: str) -> tuple[int, int] | None:
    """Which word has the code, and which of that word's particulars it is."""
    if not (found := BLANK in wording and _PLACE_OF_CODE.search(wording)):
        return None
    *earlier_words, word = wording[: found.end()].split(" ")
    return len(earlier_words), word.count(BLANK) - 1


def _code_in(word: str, position: int) -> str | None:
    particular: str = _PARTICULAR.findall(word)[position]
    return particular if particular.isdecimal() and len(particular) <= LONGEST_CODE else None
