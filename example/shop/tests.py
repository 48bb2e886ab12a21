from django.core import mail
from django.test import TestCase

from shop.orders import place_order
from tasks_app.testing import run_due


class OrderTests(TestCase):
    def test_an_order_gets_a_receipt(self):
        place_order("ada@example.com", 1250)
        run_due()
        assert mail.outbox[0].body == "You paid 12.50."
