"""Signs operators in and out, and serves the static files, which the sign-in page needs too."""

import re
from importlib.resources import files
from urllib.parse import parse_qs

from litestar import Response, Router, get, post
from litestar.params import FromPath, FromQuery
from litestar.response import Redirect

from tidegate.basics.units import KIB
from tidegate.store.errors import Unavailable
from tidegate_gateway.access.gate import SESSION_SECONDS
from tidegate_gateway.access.roles import Role
from tidegate_gateway.api.backend import AnyRequest, Backend, access
from tidegate_gateway.console.rendering import page
from tidegate_gateway.http.problems import HttpError

# No browser reads a host out of such a path, whatever the query holds.
_OWN_PAGE = re.compile(r"(/|(/[\w-]+)+)(\?[!-~]*)?", re.ASCII)
_MEDIA_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


@get("/sign-in")
async def form(request: AnyRequest, to: FromQuery[str] = "/") -> Response[bytes]:
    return page(request, "sign_in", to=to, wrong=False)


@post("/sign-in", request_max_body_size=16 * KIB)
async def sign_in(gateway: Backend, request: AnyRequest) -> Response[bytes] | Redirect:
    if request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
        raise HttpError(403, "sign in on the console's own page")
    fields = parse_qs((await request.body()).decode(errors="replace"))
    given = {name: values[0] for name, values in fields.items()}
    to = given.get("to", "")
    to = to if _OWN_PAGE.fullmatch(to) else "/"
    catalog = gateway.service.catalog.current
    asker = gateway.gate.by_token(catalog, given.get("token", "").encode())
    if asker is None or asker.role is Role.READER:
        return page(request, "sign_in", 401, to=to, wrong=True)
    onward = Redirect(to, status_code=303)
    over_tls = request.headers.get("origin", "").startswith("https:")
    onward.set_cookie(
        gateway.gate.cookie,
        gateway.gate.new_session(catalog, asker.name),
        max_age=SESSION_SECONDS,
        httponly=True,
        samesite="lax",
        secure=over_tls,
    )
    return onward


@post("/sign-out", status_code=204)
async def sign_out(gateway: Backend, request: AnyRequest) -> Response[None]:
    if session := access(request).session:
        try:
            await gateway.gate.sign_outs.add(session)
        except Unavailable as error:
            raise HttpError(503, f"you are not signed out yet: {error}; try again") from None
    done = Response(None)
    done.delete_cookie(gateway.gate.cookie)
    return done


@get("/static/{name:str}")
async def static(name: FromPath[str]) -> Response[bytes]:
    known = {file.name: file for file in (files(__package__) / "static").iterdir()}
    if name not in known:
        raise HttpError(404, "there is no such file")
    return Response(known[name].read_bytes(), media_type=_MEDIA_TYPES[name.rpartition(".")[2]])


router = Router("/", route_handlers=[form, sign_in, sign_out, static], include_in_schema=False)
