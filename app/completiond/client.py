"""How our own commands call a server."""

from typing import Any

import httpx

from completiond.core.errors import StartupError, first_line


def client_options(url: str, api_key: str | None) -> dict[str, Any]:
    """For httpx. The URL may lack its scheme, and may be that of /v1 or of /v1/completions."""
    url = url if "://" in url else f"http://{url}"
    try:
        base = httpx.URL(url.rstrip("/").removesuffix("/completions").removesuffix("/v1"))
    except httpx.InvalidURL as error:
        raise StartupError(f"{url} is not a URL: {first_line(error)}") from None
    return {
        "base_url": base,
        "headers": {b"Authorization": f"Bearer {api_key}".encode()} if api_key else {},
        "verify": httpx.create_ssl_context(),  # It is slow to make, so clients share it.
    }
