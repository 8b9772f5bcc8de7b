"""Ray's Jobs API, over HTTP. Ray's own client has no timeouts, and lets RAY_ADDRESS override the address."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import requests
from requests.adapters import HTTPAdapter, Retry

from qbisect.errors import InputError
from qbisect.evaluate.cluster_checks import CONNECT_S
from qbisect_workers.pool.settings import OLDEST_RAY
from qbisect_workers.tasks.blobs import digest

ANSWER_S = 120
POLL_S = 1
# A proxy answers so while the head is busy or restarts. These tries last two minutes. A POST is never sent twice.
RETRY = Retry(total=7, backoff_factor=1, status_forcelist=(502, 503, 504), raise_on_status=False)
FIRST_RETRY = RETRY.new(total=2, connect=0, read=0, other=0)  # a wrong address is told at once
ENDED = ("SUCCEEDED", "FAILED", "STOPPED")
URL_REMEDY = "Give the URL of the cluster's dashboard, such as http://HOST:8265."
TOKEN_REMEDY = "Set RAY_AUTH_TOKEN to what `ray get-auth-token` prints on the head."

Details = dict[str, Any]  # Ray's record of a job


def package_uri(key: str) -> str:
    return f"gcs://{_package_name(key)}"


def _package_name(key: str) -> str:
    return f"_ray_pkg_{key}.zip"


def _token() -> str:
    """From the places that Ray's manual names, in Ray's order."""
    if os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        return ""
    token, named = os.environ.get("RAY_AUTH_TOKEN", "").strip(), os.environ.get("RAY_AUTH_TOKEN_PATH")
    file = Path(named) if named else Path.home() / ".ray" / "auth_token"
    if not token and file.is_file():
        token = file.read_text(errors="replace").strip()
    if named and not token:
        raise InputError(f"RAY_AUTH_TOKEN_PATH names {file}, which holds no token. Put the cluster's token there.")
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"The token has characters that no token has. {TOKEN_REMEDY}")
    return token


class Client:
    def __init__(self, address: str | None) -> None:
        if not address:
            raise InputError(f"--address is missing. {URL_REMEDY}")
        if not address.startswith(("http://", "https://")):
            raise InputError(
                f"--address {address}: this is no URL. {URL_REMEDY} HOST:PORT and auto are for `qbisect run`."
            )
        self.address = address.rstrip("/")
        self._headers = {"Authorization": f"Bearer {token}"} if (token := _token()) else {}
        self._uploaded: list[str] = []
        self._session = requests.Session()
        self._session.mount(self.address, HTTPAdapter(max_retries=FIRST_RETRY))
        try:
            theirs = self._ask("GET", "/api/version", wait_s=CONNECT_S, or_missing=True).json()["ray_version"]
            is_too_old = tuple(map(int, theirs.split(".")[:2])) < OLDEST_RAY
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"--address {address}: what answers there is not Ray. {URL_REMEDY}") from None
        if is_too_old:
            oldest = ".".join(map(str, OLDEST_RAY))
            raise InputError(f"--address {address}: the cluster has Ray {theirs}. Install Ray {oldest} or later there.")
        self._session.mount(self.address, HTTPAdapter(max_retries=RETRY))

    def upload(self, content: bytes) -> str:
        """Store bytes on the head, and return their key."""
        self._uploaded.append(digest(content))
        # Ray drops a package ten minutes after it was last asked about, and a slow upload takes longer.
        for key in self._uploaded:
            endpoint = f"/api/packages/gcs/{_package_name(key)}"
            is_there = self._ask("GET", endpoint, or_missing=True).ok
        if not is_there:
            self._ask("PUT", endpoint, data=content, send_s=ANSWER_S)
        return key

    def submit(self, request: dict[str, Any]) -> None:
        self._ask("POST", "/api/jobs/", json=request)

    def jobs(self) -> list[Details]:
        return self._ask("GET", "/api/jobs/").json()

    def job(self, job_id: str) -> Details:
        answer = self._ask("GET", f"/api/jobs/{quote(job_id, safe='')}", or_missing=True)
        if not answer.ok or not isinstance(answer.json(), dict):
            raise InputError(f"{self.address} has no job {job_id}. `qbisect jobs` lists those since its head started.")
        return answer.json()

    def watch(self, job_id: str) -> Iterator[Details]:
        """The job's record, again and again until it has ended."""
        while (job := self.job(job_id))["status"] not in ENDED:
            yield job
            time.sleep(POLL_S)
        yield job

    def log(self, job: Details) -> str:
        return self._ask("GET", f"/api/jobs/{quote(job['submission_id'])}/logs").json()["logs"]

    def stop(self, job: Details) -> None:
        self._ask("POST", f"/api/jobs/{quote(job['submission_id'])}/stop")

    def download(self, job: Details, name: str) -> bytes:
        """A file in the log folder of the job's node: the one place from which Ray serves files."""
        query = {"node_id": job["driver_node_id"], "filename": name, "lines": -1, "timeout": ANSWER_S}
        return self._ask("GET", "/api/v0/logs/file", params=query).content

    def _ask(
        self,
        method: str,
        endpoint: str,
        send_s: float = CONNECT_S,
        wait_s: float = ANSWER_S,
        or_missing: bool = False,
        **content: Any,
    ) -> requests.Response:
        try:
            answer = self._session.request(
                method,
                self.address + endpoint,
                headers=self._headers,
                timeout=(send_s, wait_s),
                allow_redirects=False,
                **content,
            )
        except requests.exceptions.SSLError:
            raise InputError(
                f"--address {self.address}: the TLS handshake failed. Use http://, or set REQUESTS_CA_BUNDLE."
            ) from None
        except (requests.RequestException, ValueError):
            raise InputError(
                f"--address {self.address}: it is unreachable, or no dashboard answers there. "
                "Check that the cluster is up, and that this is its dashboard's port, which is mostly 8265."
            ) from None
        if answer.status_code in (401, 403):
            problem = "the cluster refuses the token" if self._headers else "there is no token for the cluster"
            raise InputError(f"--address {self.address}: {problem}. {TOKEN_REMEDY}")
        if answer.status_code != 200 and not (or_missing and answer.status_code == 404):
            reason = answer.text.strip().rpartition("\n")[2][:300] or answer.reason
            raise InputError(
                f"--address {self.address}: it answers {answer.status_code} to {endpoint}: {reason}. "
                "Check that the cluster is healthy, and try again."
            )
        return answer
