"""What the first page shows."""

from django import template

from tasks_app.templatetags.belfry_navigation import pages_in

register = template.Library()


@register.simple_tag(takes_context=True)
def belfry_overview(context: template.Context) -> object:
    from tasks_app.overview import Overview

    listed = pages_in(context["app_list"])
    return Overview(context["request"], {page["object_name"] for page in listed if page["perms"]["view"]})
