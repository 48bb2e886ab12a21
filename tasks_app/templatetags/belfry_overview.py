"""What the first page shows."""

from django import template

from tasks_app.templatetags.belfry_navigation import pages_of

register = template.Library()


@register.simple_tag(takes_context=True)
def belfry_overview(context: template.Context) -> object:
    from tasks_app.overview import Overview

    request = context["request"]
    viewed = (label for label, pages in pages_of(request).items() if pages.may_view)
    return Overview(request, {label.removeprefix("tasks_app.") for label in viewed})
