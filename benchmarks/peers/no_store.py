"""The ceiling: a Litestar handler that reads the body and stores nothing."""

from litestar import Litestar, Request, post


@post("/hooks/bench", status_code=200)
async def hook(request: Request) -> dict[str, str]:
    await request.body()
    return {"status": "QUEUED"}


app = Litestar([hook])
