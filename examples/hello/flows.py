from tidegate import Context


def hello(ctx: Context) -> None:
    """Under `tidegate up --watch`, a change here takes effect when you save it."""
    ctx.log(f"{ctx.variables['greeting']}! Got {len(ctx.trigger.body)} bytes.")
