"""Defines and checks the `endpoint*` keys of `nemo-vlm-evaluate`."""

import os
from dataclasses import dataclass
from urllib.parse import urlsplit

from nemo_vlm.config.errors import UserError, require

# Not OPENAI_API_KEY, which would then go to every server that is scored.
KEY_VARIABLE = "NEMO_VLM_API_KEY"


@dataclass(frozen=True)
class EndpointOptions:
    """Which server to score, and how to ask it. conf/evaluate.yaml describes each key."""

    endpoint: str | None = None
    endpoint_model: str | None = None
    endpoint_timeout_seconds: float = 300.0
    endpoint_retries: int = 5
    endpoint_concurrency: int = 8

    @property
    def base_url(self) -> str:
        """The address that `/chat/completions` is added to. A bare host gets `/v1`."""
        url = (self.endpoint or "").rstrip("/").removesuffix("/chat/completions")
        return url if urlsplit(url).path else f"{url}/v1"

    def check(self) -> None:
        """Raises a `UserError` for a mistake. It never repeats the URL, which may hold a key."""
        try:
            url = urlsplit(self.endpoint or "")
            is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            is_valid = False
        require(
            is_valid and self.base_url.isprintable() and " " not in self.base_url,
            "endpoint is not a web address. Give one such as http://localhost:8000/v1",
        )
        require(
            not any(character in self.base_url for character in "@?#"),
            f"endpoint cannot hold a password or parameters. Put the API key in {KEY_VARIABLE}.",
        )
        for name in ("endpoint_timeout_seconds", "endpoint_concurrency"):
            require(getattr(self, name) > 0, f"{name} must be above 0.")
        require(self.endpoint_retries >= 0, "endpoint_retries must be at least 0.")
        api_key()


def api_key() -> str:
    """Returns the server's API key from the environment, or "" if there is none."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{KEY_VARIABLE} has a line break or a character outside ASCII. Fix it.")
    return key
