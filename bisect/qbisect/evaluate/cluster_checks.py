"""Plain messages for a cluster that cannot be used. Left to itself, Ray tries for minutes and prints a traceback."""

import socket
from contextlib import suppress
from urllib.parse import urlsplit

from qbisect.errors import InputError
from qbisect_workers.pool.protocol import JoinError

CONNECT_S = 5
TOKEN_REMEDY = (
    "Set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN to what `ray get-auth-token` prints on the head. "
    "For a cluster without tokens, set RAY_AUTH_MODE=disabled."
)
ADDRESS_REMEDY = "Give the head's HOST:PORT, where the port is mostly 6379."
SUBMIT_REMEDY = "To send the job to a dashboard's http:// URL, use `qbisect submit`."


def check_head(address: str) -> None:
    """Whether the address of `run` can be that of a head."""
    if address == "auto":
        return
    if "://" in address:
        raise InputError(
            f"--address {address}: `run` joins a cluster from one of its nodes, and takes HOST:PORT or auto. "
            f"{SUBMIT_REMEDY}"
        )
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError(address)
        connection = socket.create_connection((parts.hostname, parts.port), CONNECT_S)
    except ValueError:
        raise InputError(f"--address {address}: this is not a HOST:PORT. {ADDRESS_REMEDY}") from None
    except OSError as error:
        raise InputError(
            f"--address {address} is unreachable ({error.strerror or error}). Check that the cluster is up."
        ) from None
    with connection, suppress(OSError):
        connection.sendall(b"GET /api/version HTTP/1.0\r\n\r\n")
        if connection.recv(16).startswith(b"HTTP/1."):
            raise InputError(f"--address {address}: a web server answers there. {ADDRESS_REMEDY} {SUBMIT_REMEDY}")


def join_refused(address: str, error: JoinError) -> InputError:
    if error.is_about_token:
        return InputError(f"--address {address}: the token is missing, or the cluster refuses it. {TOKEN_REMEDY}")
    return InputError(
        f"--address {address}: could not join the cluster. `run` works on one of its nodes, with the same Ray and "
        f"Python. From any other machine, use `qbisect submit`. Ray says: {' '.join(error.reason.split())}"
    )
