"""What the first page shows."""

from django import template

register = template.Library()


@register.simple_tag(takes_context=True)
def belfry_overview(context: template.Context) -> object:
    from tasks_app.overview import Overview

    listed = [page for app in context["app_list"] for page in app["models"]]
    return Overview(context["request"], {page["object_name"] for page in listed if page["perms"]["view"]})
