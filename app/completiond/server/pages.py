"""The playground and the API docs. Neither loads anything from another host."""

from fastapi import APIRouter, Request, Response
from fastapi.staticfiles import StaticFiles

router = APIRouter(include_in_schema=False)

# The second package is only there for its copy of Swagger UI.
_FILES = StaticFiles(packages=[("completiond.server", "playground"), ("fastapi_offline", "static")])
_POLICY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; "
)
_PLAYGROUND_POLICY = "style-src 'self'; img-src 'self'; require-trusted-types-for 'script'"
_SWAGGER_POLICY = "style-src 'self' 'unsafe-inline'; img-src 'self' data:"


async def _file(request: Request, name: str, policy: str) -> Response:
    response = await _FILES.get_response(name, request.scope)
    response.headers["Content-Security-Policy"] = _POLICY + policy
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers["Cache-Control"] = "no-cache"
    return response


@router.get("/")
@router.get("/playground/{name}")
async def asset(request: Request) -> Response:
    return await _file(request, request.path_params.get("name", "index.html"), _PLAYGROUND_POLICY)


@router.api_route("/docs", methods=["GET", "HEAD"])
async def docs(request: Request) -> Response:
    # Every route answers with a slash too, but there the page's relative links would break. So a
    # browser is sent on, by a relative address that keeps a proxy's prefix.
    if request.scope["raw_path"].endswith(b"/"):
        return Response(media_type="text/html", headers={"Refresh": "0; url=../docs"})
    return await _file(request, "docs.html", _SWAGGER_POLICY)
