"""The price of a list of items, worked out in decimals."""

from collections.abc import Iterable
from decimal import ROUND_HALF_UP, Decimal, InvalidOperation
from typing import Any

from tasks_app.core import codec
from tasks_app.exceptions import InvalidInput
from tasks_app.workflows.messages import Options

CENT = Decimal("0.01")
# Below this, a JSON number holds every cent.
MAX_AMOUNT = 10**13


def write_totals(options: Options, items: Iterable[Any]) -> None:
    net = sum((_price(item) for item in items if isinstance(item, dict)), Decimal(0))
    if 0 < (discount := _number(options.get("discount")) or 0) <= 100:
        net -= net * discount / 100
    tax = net * (_number(options.get("tax")) or 0) / 100
    options["total"] = _rounded(net + tax)
    options["currency"] = options.get("currency") or "USD"
    options.pop("net", None)
    options.pop("tax_amount", None)
    if _rounded(tax):
        options.update(net=_rounded(net), tax_amount=_rounded(tax))


def _price(item: codec.Object) -> Decimal:
    amount, interval = _number(item.get("amount")), _number(item.get("interval") or 1)
    if amount is None or amount <= 0 or interval is None or interval < 0:
        return Decimal(0)
    return amount * (interval or 1)


def _number(value: Any) -> Decimal | None:
    try:
        number = Decimal(str(value))
    except InvalidOperation:
        return None
    return _in_range(number) if number.is_finite() else None


def _rounded(amount: Decimal) -> float:
    return float(_in_range(amount).quantize(CENT, ROUND_HALF_UP))


def _in_range(number: Decimal) -> Decimal:
    if number.copy_abs() >= MAX_AMOUNT:
        raise InvalidInput(f"{number:.3g} is too large for a price; the limit is {MAX_AMOUNT:,}.")
    return number
