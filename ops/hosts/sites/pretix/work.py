"""Four people want the three tickets of a concert. Three order theirs, and the orders are exported."""

from datetime import timedelta
from decimal import Decimal

from django.utils.timezone import now
from django_scopes import scopes_disabled
from pretix.base.models import CachedFile, CartPosition, Event, Organizer, User
from pretix.base.services.cart import CartError, add_items_to_cart
from pretix.base.services.export import export
from pretix.base.services.orders import perform_order
from pretix.base.settings import GlobalSettingsObject

import lab


def buy(event: Event, item: int, buyer: str) -> str:
    wanted = [{"item": item, "variation": None, "count": 1}]
    try:
        add_items_to_cart.apply_async(args=(event.pk, wanted, buyer)).get(timeout=lab.PATIENCE_SECONDS)
    except CartError as refusal:
        return str(refusal)
    positions = list(CartPosition.objects.filter(cart_id=buyer).values_list("pk", flat=True))
    payment = {"id": "1", "provider": "manual", "max_value": None, "min_value": None}
    payment |= {"multi_use_supported": False, "info_data": {}}
    order = perform_order.apply_async(args=(event.pk, [payment], positions, f"{buyer}@example.org", "en"))
    return "ordered" if order.get(timeout=lab.PATIENCE_SECONDS)["order_id"] else "no order"


def export_orders(event: Event) -> int:
    user = User.objects.create_user("seller@example.org", "a password")
    team = event.organizer.teams.create(all_events=True, all_event_permissions=True)
    team.members.add(user)
    file = CachedFile.objects.create(expires=now() + timedelta(hours=1))
    arguments = {
        "user": user.pk,
        "device": None,
        "token": None,
        "fileid": str(file.pk),
        "provider": "orderlist",
    }
    form = {"_format": "orders:default", "paid_only": False}
    export.apply_async(args=(event.pk,), kwargs=arguments | {"form_data": form}).get(
        timeout=lab.PATIENCE_SECONDS
    )
    file.refresh_from_db()
    return len(file.file.read().splitlines())


with scopes_disabled():
    GlobalSettingsObject().settings.update_check_perform = False  # It would call out.
    organizer = Organizer.objects.create(name="Hall", slug="hall")
    event = Event.objects.create(
        organizer=organizer, name="Concert", slug="concert", date_from=now() + timedelta(days=30), live=True
    )
    event.settings.payment_manual__enabled = True
    ticket = event.items.create(name="Ticket", default_price=Decimal(20))
    event.quotas.create(name="Seats", size=3).items.add(ticket)
    answers = [buy(event, ticket.pk, buyer) for buyer in ("ann", "ben", "cem", "dee")]
    lab.report(
        answers=answers,
        orders=list(event.orders.order_by("email").values_list("email", "status", "total")),
        exported_lines=export_orders(event),
    )
