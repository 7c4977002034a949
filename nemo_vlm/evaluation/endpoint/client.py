"""Sends requests to one OpenAI-compatible server, with time limits and retries."""

import asyncio
import json
import logging
import ssl
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import httpx2

from nemo_vlm.config.errors import UserError, require
from nemo_vlm.data.conversation import SampleError
from nemo_vlm.evaluation.endpoint.settings import KEY_VARIABLE, EndpointOptions, api_key
from nemo_vlm.printable import printable

log = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_RESPONSE_BYTES = 32 * 2**20
_FIRST_WAIT_SECONDS, _MAX_WAIT_SECONDS = 1.0, 30.0
# Statuses that blame one request. Servers also answer 500 to an input that they cannot process.
_BAD_REQUEST = (400, 413, 415, 422, 500)
_ADVICE = {
    401: f"Set {KEY_VARIABLE} to the server's API key.",
    403: f"Set {KEY_VARIABLE} to a key that may use this model.",
    404: "Check endpoint_model, and the path in endpoint, which usually ends in /v1.",
    429: "Lower endpoint_concurrency, or raise endpoint_retries.",
}


class Completion(NamedTuple):
    """A server's answer to one request."""

    content: str
    reasoning: str  # if the server separates it from the content
    cut_off: bool


class _Failure(NamedTuple):
    """Why one attempt failed."""

    cause: str
    advice: str = "Check the server's log."
    status: int | None = None
    retry_after: float = 0.0  # in seconds, if the server asked for a wait

    @property
    def is_transient(self) -> bool:
        return self.status is None or self.status in (408, 429) or self.status >= 500


class Client:
    """A connection to the server. Close it with `aclose`.

    Requests and the key go only to its address: it follows no redirect, and uses no proxy.
    """

    def __init__(self, options: EndpointOptions) -> None:
        self._options, self._key, self._has_warned = options, api_key(), False
        self._http = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            follow_redirects=False,
            trust_env=False,
            verify=ssl.create_default_context(),  # which still reads SSL_CERT_FILE
            timeout=None,  # httpx limits each read, which a trickle of bytes would get around
            limits=httpx2.Limits(max_connections=options.endpoint_concurrency),
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def model_name(self) -> str:
        """Returns `endpoint_model`, or else the name of the server's only model."""
        if self._options.endpoint_model:
            return self._options.endpoint_model
        try:
            names = await self._request("models", None, _model_names)
        except SampleError as error:
            raise UserError(f"Cannot list the models: {error}. Set endpoint_model.") from None
        require(
            len(names) == 1,
            f"The server lists {len(names)} models. Name one with endpoint_model=. "
            f"{self._quote(', '.join(names))}",
        )
        return names[0]

    async def complete(self, body: bytes) -> Completion:
        """Returns the answer to a chat completion request, which is given as JSON.

        Raises:
            SampleError: The server cannot answer this request.
            UserError: The server cannot answer any request for now.
        """
        return await self._request("chat/completions", body, _completion)

    async def _request(self, path: str, body: bytes | None, parse: Callable[[Any], T]) -> T:
        """Sends a request until it succeeds or has no retries left, and parses the response."""
        url, retries = f"{self._options.base_url}/{path}", self._options.endpoint_retries
        wait = _FIRST_WAIT_SECONDS
        for attempt in range(retries + 1):
            result: T | _Failure = await self._attempt(url, body, parse)
            if not isinstance(result, _Failure):
                return result
            if not (failure := result).is_transient or attempt == retries:
                break
            if not self._has_warned:
                self._has_warned = True
                log.warning("%s %s. Trying again, up to %d times.", url, failure.cause, retries)
            requested = min(failure.retry_after, self._options.endpoint_timeout_seconds)
            await asyncio.sleep(max(wait, requested))
            wait = min(2 * wait, _MAX_WAIT_SECONDS)
        if failure.status in _BAD_REQUEST:
            raise SampleError(f"the server {failure.cause}")
        raise UserError(f"{url} {failure.cause}. {failure.advice}")

    async def _attempt(
        self, url: str, body: bytes | None, parse: Callable[[Any], T]
    ) -> T | _Failure:
        """Sends a GET, or a POST if there is a `body`, within the time limit."""
        seconds, content = self._options.endpoint_timeout_seconds, bytearray()
        method, headers = ("POST", {"Content-Type": "application/json"}) if body else ("GET", {})
        try:
            async with (
                asyncio.timeout(seconds),
                self._http.stream(method, url, content=body, headers=headers) as response,
            ):
                async for chunk in response.aiter_bytes():
                    content += chunk
                    if len(content) > _MAX_RESPONSE_BYTES:
                        return _Failure(f"sent more than {_MAX_RESPONSE_BYTES >> 20} MB")
        except TimeoutError:
            advice = "Raise endpoint_timeout_seconds, or lower endpoint_concurrency."
            return _Failure(f"did not answer within {seconds:g} seconds", advice)
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
            cause = self._quote(str(error) or type(error).__name__)
            return _Failure(f"could not be reached ({cause})", "Check that the server is running.")
        if response.is_success:
            try:
                return parse(json.loads(content))
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                text = self._quote(content.decode(errors="replace"))
                return _Failure(f"did not answer in OpenAI's format ({text})")
        return self._http_failure(response, content.decode(errors="replace"))

    def _http_failure(self, response: httpx2.Response, text: str) -> _Failure:
        status, wait = response.status_code, response.headers.get("Retry-After", "")
        if 300 <= status < 400:
            target = self._quote(response.headers.get("Location", "").partition("?")[0])
            advice = "Data goes only to the address in endpoint, so give that one if you trust it."
            return _Failure(f"redirects to {target}", advice, status)
        failure = _Failure(f"returned HTTP {status} ({self._quote(text)})", status=status)
        advice = _ADVICE.get(status, failure.advice)
        return failure._replace(advice=advice, retry_after=float(wait) if wait.isdecimal() else 0)

    def _quote(self, text: str) -> str:
        """Returns the start of a server's text for a message, without the key if it repeats it."""
        for spelling in (self._key, json.dumps(self._key)[1:-1]) if self._key else ():
            text = text.replace(spelling, "<hidden>")
        return printable(" ".join(text.split())[:300])


def _model_names(response: Any) -> list[str]:
    return [str(model["id"]) for model in response["data"]]


def _completion(response: Any) -> Completion:
    """Parses a chat completion. Raises one of Python's own errors if it has another form."""
    choice = response["choices"][0]
    message = choice["message"]
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    is_cut_off = choice.get("finish_reason") == "length"
    return Completion((message.get("content") or "").lstrip(), reasoning.strip(), is_cut_off)
