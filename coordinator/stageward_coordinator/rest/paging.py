"""Lists come as JSON arrays, a page at a time. A `Link` header names the next page."""

from collections.abc import Callable, Mapping
from typing import Annotated, TypeVar

from fastapi import Depends, Query, Request, Response

from stageward.errors import BadInput

T = TypeVar("T")


class _Page:
    """The `limit` and `after` of a request, as a dependency that cuts a list down to that page."""

    def __init__(
        self,
        request: Request,
        response: Response,
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
        after: Annotated[str | None, Query(description="The id or name that ended the page before.")] = None,
    ) -> None:
        self._request = request
        self._response = response
        self._limit = limit
        self._after = after

    def of(self, items: Mapping[str, T], keep: Callable[[T], bool] = lambda _: True) -> list[T]:
        """Return this page of the items to `keep`, and link to the next if there is one."""
        keys = list(items)
        if self._after is not None:
            if self._after not in items:
                raise BadInput("after: that item is not in the list. Start again from the first page.")
            keys = keys[keys.index(self._after) + 1 :]
        keys = [key for key in keys if keep(items[key])]
        if len(keys) > self._limit:
            url = self._request.url.include_query_params(after=keys[self._limit - 1])
            self._response.headers["Link"] = f'<{url.path}?{url.query}>; rel="next"'
        return [items[key] for key in keys[: self._limit]]


Page = Annotated[_Page, Depends()]
