from django.db import transaction

from shop.models import Order
from shop.tasks import send_receipt


@transaction.atomic
def place_order(email, cents):
    order = Order.objects.create(email=email, cents=cents)
    send_receipt.enqueue(order.pk)
    return order
