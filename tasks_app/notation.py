"""How every face reads an id and writes a time."""

MOST_DIGITS = 18  # More might not fit a database's integer.


def parse_id(text: str) -> int | None:
    """Return the number in `42` or `#42`, or None for text that is not the id of any row."""
    digits = text.strip().removeprefix("#")
    return int(digits) if digits.isdecimal() and len(digits) <= MOST_DIGITS else None
