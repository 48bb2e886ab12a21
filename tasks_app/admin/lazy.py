"""What is registered with the admin site in the place of Belfry's classes.

Those import nearly all of Belfry, which most of a project's web processes never need.
"""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import Any

from django.contrib import admin
from django.db.models import Model
from django.http import HttpRequest
from django.urls import URLPattern
from django.utils.functional import SimpleLazyObject

from tasks_app.admin.catalogue import ROUTES
from tasks_app.core import features


class LazyPages(SimpleLazyObject):  # type: ignore[type-arg]
    """A model's ModelAdmin, which is imported and made when anything but its addresses is asked of it.

    The class attributes are options of `AdminSite.register`.
    """

    ours: str  # The name of Belfry's class, within this package.
    theirs: Any = admin.ModelAdmin  # Another app's class for the model, with which ours is combined.

    def __init__(self, model: type[Model], site: admin.AdminSite) -> None:
        super().__init__(partial(self._make, model, site))
        vars(self).update(model=model, admin_site=site)  # An assignment would go to the ModelAdmin.

    def _make(self, model: type[Model], site: admin.AdminSite) -> Any:
        features.load()
        pages = resolve_name(f"{__package__}.{self.ours}")
        if not issubclass(pages, self.theirs):
            pages = type(self.theirs.__name__, (pages, self.theirs), {"__module__": self.theirs.__module__})
        return pages(model, site)

    @property
    def urls(self) -> list[URLPattern]:
        """Django reads every address of the project before it serves or reverses any."""
        own = [route.to(self._view_at(route.pattern)) for route in ROUTES.get(self.model, ())]
        usual = self.theirs(self.model, self.admin_site).get_urls()
        for each in usual:
            if isinstance(each, URLPattern):
                marks = vars(each.callback)  # Middleware reads these, such as `csrf_exempt`.
                each.callback = self._view_at(str(each.pattern), **marks)
        return own + usual  # type: ignore[no-any-return]

    def _view_at(self, pattern: str, /, **marks: Any) -> Callable[..., Any]:
        def view(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
            return self.views[pattern](request, *args, **kwargs)

        vars(view).update(marks, model_admin=self)
        return view
