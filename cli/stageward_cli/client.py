"""A small client of the REST API. Records are plain dictionaries, as `docs/reference.md` describes them."""

import json
import os
import ssl
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import httpx

from stageward.errors import BadInput, Unreachable
from stageward.spec.files import read_job
from stageward.spec.overrides import with_overrides
from stageward.spec.script_job import parse_job
from stageward_cli.settings import DEFAULT_HTTP, find_authority, find_token
from stageward_cli.submission import code_origin, for_remote_nodes

Record = dict[str, Any]
ENDED = ("succeeded", "failed", "stopped")


class Away(Unreachable):
    """No coordinator can answer just now. Unlike a refused token, this may pass, so it is worth trying again."""


class Client:
    """Submits, watches and controls jobs through a coordinator's REST API.

    Its methods raise `BadInput` when a request is refused, and `Unreachable` when it cannot be made.
    """

    def __init__(self, address: str | None = None, token: str | None = None) -> None:
        """`address` may list a leader and its standbys, with commas between."""
        listed = address or os.environ.get("STAGEWARD_ADDRESS") or DEFAULT_HTTP
        authority = find_authority()
        addresses = [part.strip().rstrip("/") for part in listed.split(",")]
        scheme = "https" if authority else "http"
        self._urls = [part if "://" in part else f"{scheme}://{part}" for part in addresses]
        headers = {"Authorization": f"Bearer {token or find_token()}"}
        trust = ssl.create_default_context(cadata=authority.decode() if authority else None)
        if authority:  # Python 3.13 would refuse an authority that agents take, such as one that states no key usage.
            trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
        self._http = httpx.Client(headers=headers, timeout=httpx.Timeout(60, connect=3), trust_env=False, verify=trust)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    @property
    def url(self) -> str:
        return self._urls[0]

    def submit(
        self,
        job: str | Path | Mapping[str, Any],
        *,
        idempotency_key: str | None = None,
        upload: bool = False,
        overrides: Sequence[str] = (),
    ) -> Record:
        """Queue a job and return its record. `job` is the path of a job file, or its content as a mapping.

        Relative paths start at the file's folder or, for a mapping, at the current one. With `upload`, the job's code
        and its plan or CSV schedule travel with it, and so do this process's `NCCL_*` variables. Each of
        `overrides` is a `KEY=VALUE`, as for `--set`.
        """
        if isinstance(job, Mapping):
            folder = Path.cwd()
            as_json = json.loads(json.dumps(job))
            parsed = parse_job(with_overrides(as_json, overrides)).anchored(str(folder), os.path.exists)
        else:
            folder = Path(job).absolute().parent
            parsed = read_job(Path(job), overrides)
        document = for_remote_nodes(parsed, folder) if upload else parsed.model_dump(mode="json")
        headers = {"Idempotency-Key": idempotency_key or uuid.uuid4().hex}
        params = {"folder": str(folder), "code_origin": code_origin(parsed, folder) if upload else ""}
        return self._record("POST", "jobs", json=document, params=params, headers=headers)

    def job(self, id: str) -> Record:
        return self._record("GET", f"jobs/{_segment(id)}")

    def jobs(self) -> list[Record]:
        return list(self._pages("jobs"))

    def wait(self, id: str, poll_s: float = 0.5) -> Record:
        while True:
            record = self.job(id)
            if record["state"] in ENDED:
                return record
            time.sleep(poll_s)

    def stop(self, id: str) -> Record:
        return self._record("POST", f"jobs/{_segment(id)}/stop")

    def delete(self, id: str, *, force: bool = False) -> None:
        self.request("DELETE", f"jobs/{_segment(id)}", params={"force": True} if force else None)

    def logs(self, id: str, *, rank: int | None = None, after: int = 0) -> list[Record]:
        return list(self._pages(f"jobs/{_segment(id)}/logs", rank=rank, after=after))

    def metrics(self, id: str, *, after: int = 0) -> list[Record]:
        return list(self._pages(f"jobs/{_segment(id)}/metrics", after=after))

    def stacks(self, id: str) -> Record:
        """Read the stacks of a running job's ranks."""
        return self._record("GET", f"jobs/{_segment(id)}/stacks")

    def nodes(self) -> list[Record]:
        return list(self._pages("nodes"))

    def drain(self, node: str, *, undo: bool = False) -> Record:
        return self._record("DELETE" if undo else "PUT", f"nodes/{_segment(node)}/drain")

    def clear_reroute(self, node: str) -> Record:
        return self._record("DELETE", f"nodes/{_segment(node)}/reroute")

    def clear_quarantine(self, node: str) -> Record:
        return self._record("DELETE", f"nodes/{_segment(node)}/quarantine")

    def alerts(self, *, job: str | None = None, state: str | None = None) -> list[Record]:
        return list(self._pages("alerts", job=job, state=state))

    def acknowledge(self, alert: str) -> Record:
        return self._record("POST", f"alerts/{_segment(alert)}/acknowledge")

    def request(self, method: str, route: str, **options: Any) -> httpx.Response:
        """Call any route under `/api/v1`, trying each coordinator in turn. One that answers goes first next time."""
        failures = []
        for url in list(self._urls):
            try:
                response = self._http.request(method, f"{url}/api/v1/{route}", **options)
            except (httpx.TransportError, httpx.InvalidURL) as error:
                failures.append(f"Cannot reach the coordinator at {url} ({error}).")
                continue
            if response.status_code >= 500 or not _is_from_a_coordinator(response):
                failures.append(f"{url}: {_message(response)}")
                continue
            self._urls.sort(key=lambda other: other != url)
            if response.status_code in (401, 403):
                raise Unreachable(f"The coordinator at {url} refused the token. {_message(response)}")
            if not response.is_success:
                raise BadInput(_message(response))
            return response
        raise Away(" ".join([*failures, "Check that it runs, and STAGEWARD_ADDRESS."]))

    def _record(self, method: str, route: str, **options: Any) -> Record:
        return dict(self.request(method, route, **options).json())

    def _pages(self, route: str, **filters: object) -> Iterator[Record]:
        params = {name: value for name, value in filters.items() if value is not None}
        response = self.request("GET", route, params=params)
        yield from response.json()
        while "next" in response.links:
            next_route = response.links["next"]["url"].partition("/api/v1/")[2]
            response = self.request("GET", next_route)
            yield from response.json()


def _segment(text: str) -> str:
    """Escape `text` so that it stays one segment of a URL's path, even if it is empty or `..`."""
    return quote(text, safe="").replace(".", "%2E") or "%20"


def _is_from_a_coordinator(response: httpx.Response) -> bool:
    """Whether a coordinator has sent this. A proxy in front of it may answer in its place, with any status."""
    if response.status_code == 204:
        return True
    if response.headers.get("content-type") != "application/json":
        return False
    return response.is_success or _error_in(response) is not None


def _message(response: httpx.Response) -> str:
    return _error_in(response) or f"It answered {response.status_code}, and is no Stageward coordinator."


def _error_in(response: httpx.Response) -> str | None:
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return None
