"""The chat page's files."""

from pathlib import Path

from litestar import Response, get
from litestar.handlers import HTTPRouteHandler

FOLDER = Path(__file__).parents[1] / "page"
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
FILES = {
    "/" if file.suffix == ".html" else f"/page/{file.name}": file
    for file in FOLDER.iterdir()
    if file.suffix in TYPES
}
# No inline code, nothing from elsewhere, and no way to turn a string into markup.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
HEADERS = {
    "content-security-policy": POLICY,
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def file_route(path: str) -> HTTPRouteHandler:
    content = FILES[path].read_bytes()

    async def send_file() -> Response[bytes]:
        return Response(content, media_type=TYPES[FILES[path].suffix], headers=HEADERS)

    return get(path, name=path)(send_file)
