"""HTTP, on fsspec's pooled connections. Hugging Face's files come this way too, which spares its rate limit."""

import base64
import time
import urllib.request
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache, partial
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import aiohttp
import fsspec
from fsspec.asyn import sync

from dist_la.config.locations import netrc_login
from dist_la.data.transport import stores
from dist_la.data.transport.retry import Refused, failure_of

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=60, sock_read=60)
_SETTLED_SECONDS = 60  # a date can stand for a version only when it is too old to be given to the next one
_MAX_DEPTH = 32  # of folders, which a server's links can nest for ever
_redirects: dict[str, str] = {}  # where a URL led when it was last asked for a range


class Response:
    """An open answer to a GET of bytes [start, stop). A server that ignores ranges sends the whole file."""

    def __init__(self, url: str, start: int = 0, stop: int | None = None) -> None:
        self._client = _client()
        ranged = {"Range": f"bytes={start}-{stop - 1}"} if stop else {}
        with stores.safe_errors():
            self._answer = self._ask(url, {"Accept-Encoding": "identity", **ranged})
        if ranged and self._answer.history:
            _redirects[url] = str(self._answer.url)
        headers = self._answer.headers
        self.is_partial = self._answer.status == 206
        self.is_page = self._answer.content_type == "text/html"
        total = headers.get("Content-Range" if self.is_partial else "Content-Length", "").rpartition("/")[2]
        self.size = int(total) if total.isdecimal() else 0
        self.version = headers.get("ETag") or _settled_date(headers.get("Last-Modified", ""))

    def _ask(self, url: str, headers: dict[str, str]) -> Any:
        address, login = _address(url)
        if target := _redirects.get(url):
            same_host = urlsplit(target)[:2] == urlsplit(address)[:2]
            try:
                return sync(self._client.loop, self._get, target, headers | login if same_host else headers)
            except Refused:  # a signed address expires
                _redirects.pop(url, None)
        return sync(self._client.loop, self._get, address, headers | login)

    async def _get(self, address: str, headers: dict[str, str]) -> Any:
        session = await self._client.set_session()
        answer = await session.get(self._client.encode_url(address), headers=headers, proxy=_proxy(address))
        if answer.status >= 400:
            answer.release()
            raise failure_of(answer.status, answer.headers)
        return answer

    def read(self, size: int) -> bytes:
        """What has arrived, up to `size` bytes. It is empty only at the end."""
        if self._answer.content.at_eof():
            return b""
        with stores.safe_errors():
            content: bytes = sync(self._client.loop, self._answer.content.read, size)
        return content

    def read_into(self, pieces: list[bytes], size: int) -> None:
        """Append up to `size` bytes to `pieces`, which keep what came before a failure."""

        async def read_all() -> None:
            left = size
            while left and (piece := await self._answer.content.read(left)):
                pieces.append(piece)
                left -= len(piece)

        with stores.safe_errors():
            sync(self._client.loop, read_all)

    def close(self) -> None:
        self._client.loop.call_soon_threadsafe(self._answer.release)


def list_folder(url: str, depth: int | None = None) -> list[str]:
    """The files that a server's index page links to, and those of the pages below it, by their paths from `url`."""
    address, login = _address(url.partition("?")[0].rstrip("/") + "/")
    with stores.safe_errors():
        links = _client(proxy=_proxy(address), **login).ls(address, detail=False)
    paths = []
    for link in (link.removeprefix(address).removeprefix("./") for link in links if link.startswith(address)):
        name = link.removesuffix("/")
        if name in ("", ".", "..") or not set(name).isdisjoint("/?#"):
            continue
        if name == link:
            paths.append(unquote(name))
        elif depth != 1:
            paths += [f"{unquote(name)}/{path}" for path in list_folder(address + link, (depth or _MAX_DEPTH) - 1)]
    return paths


def _client(proxy: str | None = None, **headers: str) -> Any:
    session = {"timeout": _TIMEOUT, "requote_redirect_url": False, "read_bufsize": 1 << 20}
    options = {"simple_links": False, "encoded": True, "proxy": proxy, "headers": headers}
    start = partial(fsspec.filesystem, "http", client_kwargs=session, skip_instance_cache=True, **options)
    return stores.once_per_process(("http", proxy, *headers.items()), start)


def _address(url: str) -> tuple[str, dict[str, str]]:
    """The address to ask, and the header that logs in there."""
    if url.startswith("hf://"):
        store = stores.filesystem(url)
        from huggingface_hub import get_token

        with stores.safe_errors():
            return store.url(url), {"Authorization": f"Bearer {token}"} if (token := get_token()) else {}
    parts = urlsplit(url)
    login = (unquote(parts.username), unquote(parts.password or "")) if parts.username else netrc_login(url)
    address = quote(parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(), safe="%/:=&?~+!$,;'@()*[]")
    return address, {"Authorization": f"Basic {base64.b64encode(':'.join(login).encode()).decode()}"} if login else {}


def _proxy(address: str) -> str | None:
    return _proxy_for(*urlsplit(address)[:2])


@cache
def _proxy_for(scheme: str, host: str) -> str | None:
    """aiohttp's own `trust_env` would also send the logins of ~/.netrc to wherever a server redirects."""
    return None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(scheme)


def _settled_date(date: str) -> str:
    with suppress(ValueError):
        if parsedate_to_datetime(date).timestamp() < time.time() - _SETTLED_SECONDS:
            return date
    return ""
