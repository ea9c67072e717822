"""Where the SuperLink listens and is reached."""

import re
import socket
from contextlib import suppress
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator

from fedsim.errors import InputError

LOOPBACK = "127.0.0.1"
LOCAL_HOSTS = (LOOPBACK, "::1", "localhost")

_FORM = re.compile(r"(?:([A-Za-z0-9][A-Za-z0-9.-]{0,252})|\[([0-9A-Fa-f:.]+)\]):([0-9]{1,5})")


def split_address(address: str) -> tuple[str, int]:
    match = _FORM.fullmatch(address)
    if not match or not 0 < int(match[3]) < 65536:
        raise ValueError(f"write it as HOST:PORT, such as link.example.org:9092, not {address!r}.")
    return match[1] or match[2], int(match[3])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def check_proxy(text: str) -> str:
    """As a URL. The error does not repeat it, since it may hold a password."""
    url = text if "://" in text else f"http://{text}"
    with suppress(ValueError):
        parts = urlsplit(url)
        # A bare / ? or # in a password would end the host, which is shown, inside that password.
        is_plain = url.isprintable() and not {*" /?#"} & {*url.partition("://")[2].rstrip("/")}
        if is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise InputError(
        "Write the proxy as http://HOST:PORT or http://USER:PASSWORD@HOST:PORT. In a password, "
        "spell / ? # and a space as %2F %3F %23 and %20."
    )


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


Address = Annotated[str, AfterValidator(lambda address: join_address(*split_address(address)))]
