"""Belfry's pages in Django's admin. Importing a module registers its pages; `access` is what they share."""

from tasks_app.admin import plain as plain
