"""Lists whose cost does not grow with their table: counts are capped, and scans go a window at a time."""

from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from django.contrib import admin
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import BadRequest
from django.core.paginator import Paginator
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from django.utils.html import format_html
from django.utils.safestring import SafeString

from tasks_app.admin.guard import ForgivingChangeList, Guarded
from tasks_app.core.notation import parse_id
from tasks_app.operations import amounts
from tasks_app.operations.reading import search
from tasks_app.operations.reading.search import Found, Position
from tasks_app.operations.states import Condition
from tasks_app.templatetags.belfry_admin import exactly

if TYPE_CHECKING:
    AnyPaginator = Paginator[Any]
else:
    AnyPaginator = Paginator

SCAN_ROWS = 100_000


class CappedPaginator(AnyPaginator):
    """One pass finds the keys of the first matches. That counts them, and any page is then a look-up."""

    object_list: Any

    @cached_property
    def keys(self) -> list[Any]:
        return list(self.object_list.values_list("pk", flat=True)[: amounts.COUNT_CAP])

    @cached_property
    def count(self) -> int:
        return len(self.keys)

    def keys_of(self, page: int) -> list[Any]:
        return self.keys[(page - 1) * self.per_page : page * self.per_page]


class Filter(admin.SimpleListFilter):
    @property
    def searched(self) -> int:
        """How many rows a search looks at while this is set."""
        return search.SEARCHED_ROWS

    @property
    def is_indexed(self) -> bool:
        """Whether an index finds the matches in the list's order, however rare they are."""
        return False


class Choice(Filter):
    """A filter with a few fixed choices: `conditions` has the label and the condition of each value."""

    conditions: ClassVar[Mapping[str, Condition]]

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(str(value), each.label) for value, each in self.conditions.items()]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if (value := self.value()) is None:
            return queryset
        return queryset.filter(self.conditions[value].rows) if value in self.conditions else queryset.none()


def as_id(text: str) -> int:
    if (number := parse_id(text)) is None:
        raise ValueError(f"{text!r:.80} is not an id.")
    return number


def as_time(text: str) -> datetime:
    moment = datetime.fromisoformat(text)
    return (moment if moment.tzinfo else timezone.make_aware(moment)).astimezone(UTC)


def linked(
    parameter: str,
    lookup: str = "",
    *,
    read: Callable[[str], Any] = str,
    indexed: bool = False,
    show: Callable[[HttpRequest, Any], object] = lambda request, value: value,
    **also: str,
) -> type[Filter]:
    """A filter that links lead to. It shows only while it is set, since finding its values takes a scan."""

    class Linked(Filter):
        title = parameter.replace("_", " ")
        parameter_name = parameter
        is_indexed = indexed

        def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
            if not (text := self.value()):
                return []
            try:
                self.given = read(text)
                label = exactly(self.given) if read is as_time else show(request, self.given)
            except (ValueError, OverflowError) as error:
                raise IncorrectLookupParameters(error) from None
            return [(text, str(label))]

        def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
            return queryset.filter(**{lookup or parameter: self.given}, **also)

    return Linked


class WindowedChangeList(ForgivingChangeList):
    model_admin: "BoundedList"
    window = 0  # How many rows it looked at, if there are more.
    has_stopped = False  # Whether a search found so many that it looked no further.
    older_url = ""

    def get_queryset(self, request: HttpRequest, exclude_parameters: Any = None) -> QuerySet[Any]:
        if any("\0" in value for value in request.GET.values()):
            raise IncorrectLookupParameters
        page, text = self.model_admin, self.query.strip()
        rows: QuerySet[Any] = super().get_queryset(request, exclude_parameters)
        if text and (exact := page.look_up(rows, text)) is not None:
            return exact
        in_use = list(self._filters_in_use())
        if page.scan_by and (text or any(not each.is_indexed for each in in_use)):
            candidates: Any = self.root_queryset
            for each in in_use:
                if each.is_indexed:
                    candidates = each.queryset(request, candidates)
            size = min([search.SEARCHED_ROWS, *(each.searched for each in in_use)]) if text else SCAN_ROWS
            if (edge := search.edge(candidates, page.scan_by, size)) is not None:
                self.window, self.older_url = size, self._url_with("before", edge)
                rows = rows.filter(**{f"{page.scan_by}__gte": edge})
        if text:
            rows, stopped_at = page.search(request, rows, text)
            if stopped_at is not None:
                self.has_stopped, self.older_url = True, self._url_with("before", stopped_at)
        return rows

    def get_ordering(self, request: HttpRequest, queryset: QuerySet[Any]) -> list[Any]:
        """Just as an index has it. Django would add the id, and sort a million rows that share a time."""
        return [*self.model_admin.get_ordering(request)]

    def get_results(self, request: HttpRequest) -> None:
        if self._is_action(request):
            return
        super().get_results(request)
        self.is_capped = self.result_count == amounts.COUNT_CAP
        paginator: Any = self.paginator
        shown = self.root_queryset.filter(pk__in=paginator.keys_of(self.page_num if self.multi_page else 1))
        shown = shown.defer(*self.model_admin.list_defer).order_by(*self.get_ordering(request, shown))
        self.result_list = self.apply_select_related(shown)
        rows = list(self.result_list)
        self.onward_url = ""
        if self.is_capped and rows and (onward := self.model_admin.onward_from(rows[-1])):
            self.onward_url = self._url_with(*onward)
        for row in rows:
            row.list = self  # For columns whose links keep the other filters.
        self.model_admin.prepare(request, rows)

    def _is_action(self, request: HttpRequest) -> bool:
        """Django answers one without showing the list."""
        has_rows = ACTION_CHECKBOX_NAME in request.POST and "_save" not in request.POST
        return has_rows and bool(self.model_admin.get_actions(request))

    def _url_with(self, parameter: str, edge: Position) -> str:
        return self.get_query_string({parameter: edge.isoformat() if isinstance(edge, datetime) else edge})

    def _filters_in_use(self) -> Iterator[Filter]:
        return (each for each in self.filter_specs if isinstance(each, Filter) and each.value() is not None)


class BoundedList(Guarded):
    # The indexed field, newest last, along which searches and filters without an index go back.
    scan_by: str | None = None
    # Large fields that the list does not show.
    list_defer: tuple[str, ...] = ()
    empty_text = "Nothing here yet."

    list_max_show_all = 0
    list_per_page = 50
    paginator = CappedPaginator
    preserve_filters = False  # A row's page has no use for them.
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False
    sortable_by = ()

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return WindowedChangeList

    def action_checkbox(self, row: Model) -> SafeString:
        """Django renders templates for each, which takes a sixth of a list's time."""
        box = '<input type="checkbox" name="{}" value="{}" class="action-select" aria-label="Select {}">'
        return format_html(box, ACTION_CHECKBOX_NAME, str(row.pk), str(row))

    def get_list_filter(self, request: HttpRequest) -> list[Any]:
        if self.scan_by is None:
            return [*self.list_filter]
        read = as_id if self.scan_by == "id" else as_time
        return [*self.list_filter, linked("before", f"{self.scan_by}__lte", read=read, indexed=True)]

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        """Only the list's own filters. Django would allow any field, and so a guess at a masked value."""
        assert request is not None
        return any(lookup == each.parameter_name for each in self.get_list_filter(request))

    def get_object(self, request: HttpRequest, object_id: str, from_field: str | None = None) -> Any:
        return None if "\0" in object_id else super().get_object(request, object_id, from_field)

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if not all(
            pk.isdecimal() and parse_id(pk) is not None for pk in request.POST.getlist(ACTION_CHECKBOX_NAME)
        ):
            raise BadRequest("Rows are selected by their ids.")
        return super().changelist_view(request, {"title": self.title_of_list} | (extra_context or {}))

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        """The list calls `look_up` and `search` instead, once it knows its window."""
        return queryset, False

    def look_up(self, rows: QuerySet[Any], text: str) -> QuerySet[Any] | None:
        """What an index finds for a search, anywhere in the table, or None if the rows must be read."""
        return search.by_number(rows, text)

    def search(self, request: HttpRequest, rows: QuerySet[Any], text: str) -> Found:
        return Found(
            rows.filter(search.having_words(self.search_fields, text)) if self.search_fields else rows
        )

    def onward_from(self, row: Any) -> tuple[str, Position] | None:
        """The filter that makes the list begin at this row."""
        return ("before", getattr(row, self.scan_by)) if self.scan_by else None

    def prepare(self, request: HttpRequest, rows: list[Any]) -> None:
        """Fetch, for all rows of one page at once, whatever else their columns show."""
