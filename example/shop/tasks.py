from datetime import timedelta

from django.core.mail import send_mail
from django.db.models import Sum
from django.utils import timezone

from shop.models import Order
from tasks_app import current_task, task


@task(attempts=5, retry_on=OSError, timeout="30s")
def send_receipt(order_id: int) -> str:
    order = Order.objects.get(pk=order_id)
    send_mail(f"Your {order}", f"You paid {order.cents / 100:.2f}.", None, [order.email])
    return f"Sent the receipt for {order}"


@task
def report_sales() -> str:
    end = current_task().slot or timezone.now()
    orders = Order.objects.filter(placed_at__gte=end - timedelta(days=1), placed_at__lt=end)
    cents = orders.aggregate(total=Sum("cents", default=0))["total"]
    report = f"Sales in 24 hours: {cents / 100:.2f}"
    send_mail("Sales", report, None, ["owner@example.com"])
    return report
