"""What every resource builds on: checked input, pages, permissions and actions."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Generic, Self, TypeVar

from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest
from ninja import Header, Path, Status
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, model_validator

from tasks_app.core.notation import MOST_DIGITS
from tasks_app.core.options import MAX_LABEL_LENGTH
from tasks_app.exceptions import InvalidInput, NotFound, WrongState
from tasks_app.http.api.errors import blaming
from tasks_app.http.callers import Forbidden
from tasks_app.operations.accounts import access
from tasks_app.operations.acting import idempotency
from tasks_app.operations.acting.bulk_action import Action
from tasks_app.operations.reading import paging

M = TypeVar("M", bound=Model)
T = TypeVar("T")

VIA = " through the JSON API"
ONE_LINE = r"^[^\x00-\x1f\x7f]+$"
# A list shows this much of each end of an error.
ERROR_EDGE = 250

Number = Annotated[int, Field(ge=0, lt=10**MOST_DIGITS)]
Label = Annotated[str, Field(max_length=MAX_LABEL_LENGTH, pattern=ONE_LINE)]
Id = Annotated[int, Path(ge=0, lt=10**MOST_DIGITS)]
IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        max_length=255,
        pattern=ONE_LINE,
        description="A request that is repeated with its key gets 200 and what the first one made.",
    ),
]


class Request(HttpRequest):
    auth: access.User


class Input(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Output(BaseModel):
    @classmethod
    def of(cls, row: object, **others: object) -> Self:
        """Every field that is not given is the row's attribute of that name."""
        return cls(**{name: getattr(row, name) for name in cls.model_fields if name not in others}, **others)


class ListQuery(BaseModel):
    limit: int = Field(50, ge=1, le=200)

    @model_validator(mode="after")
    def _is_all_known(self, info: ValidationInfo) -> Self:
        """Ninja drops an unknown parameter, and a misspelt filter would then match everything."""
        known = type(self).model_fields
        for name in (info.context or {})["request"].GET.keys() - known:
            with blaming(name):
                raise InvalidInput(f"There is no such parameter. They are {', '.join(known)}.")
        return self


class Paging(ListQuery):
    cursor: str | None = Field(None, pattern=rf"^[0-9]{{1,{MOST_DIGITS}}}$", description="A page's `next`.")

    def equal(self, *names: str) -> Q:
        """The condition of those of these filters that are given."""
        return Q(**self.model_dump(include={*names}, exclude_none=True))

    def ids(self, *sources: paging.Source) -> tuple[list[int], str | None]:
        found, rest = paging.ids(sources, int(self.cursor) if self.cursor else None, self.limit)
        return found, None if rest is None else str(rest)

    def rows(self, source: paging.Source, full: QuerySet[M]) -> tuple[list[M], str | None]:
        found, rest = self.ids(source)
        return list(full.filter(pk__in=found).order_by("-pk")), rest


class Page(BaseModel, Generic[T]):
    items: list[T]
    next: str | None = Field(description="The cursor of the next page. Only null means that there is none.")


def viewer(request: Request, model: type[Model]) -> access.User:
    if not access.may_view(request.auth, model):
        raise Forbidden(f"This account may not view {model._meta.verbose_name_plural}.")
    return request.auth


def operator(request: Request, model: type[Model]) -> access.User:
    if not access.may(viewer(request, model), access.OPERATE):
        raise Forbidden(f"This account lacks the permission {access.OPERATE}.")
    return request.auth


def find(user: access.User, rows: QuerySet[M], noun: str = "", **lookup: object) -> M:
    """Another tenant's row does not seem to exist."""
    if (row := access.visible(user, rows).filter(**lookup).first()) is None:
        raise NotFound(f"There is no such {noun or rows.model._meta.verbose_name}. It may have been purged.")
    return row


def act(user: access.User, action: Action[Any], row: Model) -> None:
    for reason in action.apply(user, [row], VIA).skipped:
        raise WrongState(f"Nothing was done to “{row}”: {reason.removesuffix('.')}.")


def act_on(request: Request, model: type[M], pk: int, action: Action[M]) -> None:
    user = operator(request, model)
    act(user, action, find(user, model._default_manager.all(), pk=pk))


def once(
    request: Request,
    key: str | None,
    what: Sequence[object],
    make: Callable[[], int],
    show: Callable[[int], T],
) -> Status[T]:
    """Answer 201 with what `make` makes, or 200 with what it made for an earlier request like this."""
    with blaming("Idempotency-Key", idempotency.KeyReused):
        made, is_new = idempotency.once(request.auth, key, what, make)
    return Status(201 if is_new else 200, show(made))
