"""The fault campaign's code in two versions. A process has the older one if its environment says so."""

import os

from celery import shared_task

from tasks_app import task
from tasks_app.workflows import Workflow
from tests.sample.campaign import note

OLD_CODE = "CAMPAIGN_OLD_CODE"


def pack(flow):
    flow.options["trail"] = ["pack"]


def insure(flow):
    flow.options["trail"].append("insure")


def ship(flow):
    flow.options["trail"].append("ship")


if os.environ.get(OLD_CODE):

    @task
    def widened(number):
        note("done")

    @shared_task(acks_late=True)
    def widened_call(number):
        return number

    shipment = Workflow("shipment", steps=[pack, ship])

else:

    @task
    def newcomer():
        note("done")

    @task
    def widened(number, factor=1):
        note("done")

    @shared_task(acks_late=True)
    def widened_call(number, factor=1):
        return number * factor

    shipment = Workflow("shipment", steps=[pack, insure, ship])
