from django.contrib import admin
from django.http import HttpResponse
from django.urls import path

from tasks_app import Task


def order(request, amount):
    handle = Task.named("host.shop.tasks.bill").enqueue(amount)
    if amount > 100:
        raise ValueError("Over the credit limit.")
    return HttpResponse(handle.id)


urlpatterns = [path("office/", admin.site.urls), path("order/<int:amount>/", order)]
