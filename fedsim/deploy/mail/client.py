"""HTTPS to the link, directly or through a proxy, and what each failure means."""

import random
import ssl
import time
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from urllib.request import getproxies, proxy_bypass

import httpx

from fedsim.deploy.access import trusting
from fedsim.deploy.address import LOCAL_HOSTS, check_proxy, split_address
from fedsim.deploy.mail.protocol import CLOCK_SECONDS, HOLD_SECONDS, PREFIX
from fedsim.errors import FedsimError, InputError

CALL_SECONDS = HOLD_SECONDS + 10  # without a byte, after which a connection counts as dead
LONGEST_PAUSE = 2.0


class LinkError(FedsimError):
    """A request to the link failed, and may be made again. The text names the likely remedy."""


class LinkClient:
    """Trusts the federation's own authority and no other, so a proxy sees only ciphertext.

    `headers` gives each request's own.
    """

    def __init__(
        self,
        address: str,
        authority: str,
        *,
        headers: Callable[[], Mapping[str, str]] = dict,
        proxy: str | None = None,
    ) -> None:
        self.address, self._headers = address, headers
        self._proxy = _proxy(proxy) if proxy else None
        self._base = f"https://{address}{PREFIX}"
        self._client = httpx.Client(verify=trusting(authority), proxy=self._proxy, trust_env=False)
        self.clock = 0.0  # how far this machine's is ahead of the link's, to a second or so

    @property
    def way(self) -> str:
        """The link's address, and any proxy's without its password."""
        proxy = self._proxy and f" through the proxy {self._proxy.url.netloc.decode()}"
        return f"{self.address}{proxy or ''}"

    def post(self, route: str, body: bytes = b"", *, timeout: float = CALL_SECONDS) -> bytes:
        """Raises LinkError, or InputError for what waiting cannot mend."""
        try:
            response = self._client.post(
                self._base + route, content=body, headers=self._headers(), timeout=timeout
            )
        except (httpx.HTTPError, ssl.SSLError) as error:
            raise self._meaning_of(error) from None
        if date := response.headers.get("date"):
            self.clock = time.time() - parsedate_to_datetime(date).timestamp() - 0.5
        if response.status_code == httpx.codes.FORBIDDEN:
            raise InputError(
                f"This node is not registered with the SuperLink at {self.address}. The "
                "coordinator must prepare the federation with this site's card, and run the same "
                "version of fedsim."
            )
        if response.status_code == httpx.codes.UNAUTHORIZED:
            raise LinkError(
                f"The SuperLink refuses this node. This clock is {self.clock:+.0f} s from its own, "
                f"and must be within {CLOCK_SECONDS} s. Set both by NTP."
            )
        if response.status_code != httpx.codes.OK:
            raise LinkError(
                f"The SuperLink at {self.way} answered with status {response.status_code}. Check "
                "that it runs the same version of fedsim."
            )
        return response.content

    def close(self) -> None:
        self._client.close()

    def _meaning_of(self, error: Exception) -> FedsimError:
        cause: BaseException | None = error
        while cause and not isinstance(cause, ssl.SSLCertVerificationError):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, ssl.SSLCertVerificationError):
            return InputError(
                f"The server at {self.way} does not have the federation's certificate "
                f"({cause.verify_message}). If the coordinator has prepared a new federation, join "
                "that. If a proxy or firewall inspects TLS, have it pass this address untouched."
            )
        if isinstance(error, httpx.ProxyError):
            return LinkError(
                f"No tunnel to {self.way}: {str(error)!r:.100}. Check the proxy's user and "
                "password, and that it allows CONNECT to that port."
            )
        return LinkError(
            f"The SuperLink at {self.way} does not answer. Check that `fedsim deploy link` is "
            "running, and that no firewall or missing proxy is in the way."
        )


def proxy_for(address: str) -> str | None:
    """As HTTPS_PROXY and NO_PROXY have it. This machine itself needs none."""
    host, proxies = split_address(address)[0], getproxies()
    direct = host in LOCAL_HOSTS or proxy_bypass(address)
    return None if direct else proxies.get("https") or proxies.get("all")


def back_off(failures: int) -> None:
    """At once after a cut, then ever later, and out of step with other nodes."""
    if failures > 1:
        time.sleep(min(LONGEST_PAUSE, 0.02 * 2 ** min(failures, 10)) * random.uniform(0.5, 1))


def _proxy(text: str) -> httpx.Proxy:
    url = check_proxy(text)
    own = ssl.create_default_context() if url.startswith("https") else None
    return httpx.Proxy(url, ssl_context=own)
