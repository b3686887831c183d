def split(ctx):
    for event in ctx.trigger.json():
        # An event can come again in another array, and its id drops that repeat.
        ctx.emit("mail_event", event, id=event["sg_event_id"])


def note_bounce(ctx):
    ctx.state["bounces"] = ctx.state.get("bounces", 0) + 1
    ctx.log(f"{ctx.trigger.json()['email']} has bounced {ctx.state['bounces']} times")
