"""Downloads the files that rows name, without letting a row reach into the private network."""

import asyncio
import ipaddress
import socket
import tempfile
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import IO

import aiohttp
from aiohttp.abc import ResolveResult
from yarl import URL

from airflow_provider_rayllm import __version__
from airflow_provider_rayllm.errors import RowError, describe
from airflow_provider_rayllm.io.media.sizes import HELD_WHOLE_BYTES, SizeLimit

_MAX_REDIRECTS = 5
_PAUSES_SECONDS = (0.5, 2.0)
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=20)
# A try has this long, and a second more for each MiB that arrives.
_TRY_SECONDS = 60
_VERSION_SECONDS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_WORTH_A_RETRY = (408, 429, 500, 502, 503, 504)
# IPv6 ranges whose last four bytes are an IPv4 address, to which a gateway may forward.
_CARRY_IPV4 = tuple(map(ipaddress.IPv6Network, ("::/96", "::ffff:0:0/96", "::ffff:0:0:0/96", "64:ff9b::/96")))


class AddressGuard:
    def __init__(self, allowed_private_hosts: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._networks: list[ipaddress.IPv4Network | ipaddress.IPv6Network] = []
        for entry in allowed_private_hosts:
            try:
                self._networks.append(ipaddress.ip_network(entry, strict=False))
            except ValueError:
                self._names.add(entry.lower().rstrip("."))

    def check(self, host: str, address: str) -> None:
        try:
            parsed = ipaddress.ip_address(address)
        except ValueError:
            raise RowError(f"{host} is not a plain IP address") from None
        if isinstance(parsed, ipaddress.IPv6Address):
            if any(parsed in network for network in _CARRY_IPV4) and not parsed.is_loopback:
                parsed = ipaddress.IPv4Address(parsed.packed[-4:])
            else:
                parsed = parsed.sixtofour or parsed
        is_special = parsed.is_multicast or parsed.is_reserved or getattr(parsed, "is_site_local", False)
        is_allowed = host.lower().rstrip(".") in self._names or any(parsed in net for net in self._networks)
        if not is_allowed and (is_special or not parsed.is_global):
            raise RowError(f"{host} is a private address. If it is yours, add it to allowed_private_hosts")


class _GuardedResolver(aiohttp.ThreadedResolver):
    """The connection goes to the very addresses that were checked, so a second lookup cannot change them."""

    def __init__(self, guard: AddressGuard) -> None:
        super().__init__()
        self._guard = guard

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        results = await super().resolve(host, port, family)
        for result in results:
            self._guard.check(host, result["host"])
        return results


class _BusyError(RowError):
    """The server may answer on another try."""


class Downloader:
    """Uses no proxy, which would look names up where we cannot check them, and keeps no cookies."""

    def __init__(self, allowed_private_hosts: Iterable[str]) -> None:
        self._guard = AddressGuard(allowed_private_hosts)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(resolver=_GuardedResolver(self._guard)),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": f"airflow-provider-rayllm/{__version__}", "Accept-Encoding": "identity"},
            timeout=_TIMEOUT,
            auto_decompress=False,
        )

    async def get(self, address: str, limit: SizeLimit) -> tuple[IO[bytes], str | None]:
        """With its `version`."""
        pauses = list(_PAUSES_SECONDS)
        while True:
            try:
                async with (
                    asyncio.timeout(_TRY_SECONDS) as time,
                    self._follow("GET", URL(address)) as response,
                ):
                    return await _body(response, limit, time), _version(response)
            except ValueError as error:
                raise RowError(f"the address is not valid ({describe(error)})") from None
            except (aiohttp.ClientError, TimeoutError, _BusyError) as error:
                if not pauses:
                    raise RowError(describe(error)) from None
            await asyncio.sleep(pauses.pop(0))

    async def version(self, address: str) -> str | None:
        """By the ETag. It is asked for once and briefly, since no row starts before all have theirs."""
        with suppress(ValueError, aiohttp.ClientError, TimeoutError, RowError):
            async with asyncio.timeout(_VERSION_SECONDS), self._follow("HEAD", URL(address)) as response:
                return _version(response)
        return None

    async def close(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def _follow(self, method: str, url: URL) -> AsyncIterator[aiohttp.ClientResponse]:
        for _ in range(_MAX_REDIRECTS + 1):
            host = url.raw_host
            if url.scheme not in ("http", "https") or not host:
                raise RowError("it does not lead to an HTTP address")
            if ":" in host or host.replace(".", "").isdigit():  # aiohttp asks no resolver about these
                self._guard.check(host, host)
            async with self._session.request(method, url, allow_redirects=False) as response:
                if response.status == 200:
                    yield response
                    return
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    kind = _BusyError if response.status in _WORTH_A_RETRY else RowError
                    raise kind(f"the server answered {response.status}")
                url = url.join(URL(response.headers["Location"]))
        raise RowError(f"it redirects more than {_MAX_REDIRECTS} times")


def _version(response: aiohttp.ClientResponse) -> str | None:
    # A redirect's query is often a signature, which is new each time.
    tag = response.headers.get("ETag")
    return f"{response.url.with_query(None)} {tag}" if tag else None


async def _body(response: aiohttp.ClientResponse, limit: SizeLimit, time: asyncio.Timeout) -> IO[bytes]:
    limit.check(response.content_length or 0)
    with ExitStack() as on_failure:
        body = on_failure.enter_context(tempfile.SpooledTemporaryFile(HELD_WHOLE_BYTES))
        async for piece in response.content.iter_any():
            limit.check(body.tell() + len(piece))
            body.write(piece)
            if not time.expired():
                time.reschedule((time.when() or 0) + len(piece) / 2**20)
        on_failure.pop_all()
    body.seek(0)
    return body
