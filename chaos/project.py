"""The project that the trial runs."""

from tests.harness.stack import flow, url_flow

_SYNC, _ASYNC = '{ python = "steps:block" }', '{ python = "steps:wait" }'
# The attempts outlast a step's own failures, and those that many deaths of runners count as.
_COMMON = 'secrets = ["secret"]\nretry = { attempts = 20, delay = "0.1s", max_delay = "0.4s" }'
_KEY = 'key = "json:key"'
_READ_RESULT = '{ python = "steps:read_result" }'
_COUNT, _HEAR = '{ python = "steps:count" }', '{ python = "steps:hear" }'
# With the shortest window, no promise can rest on the broker's memory of message ids.
DEDUPE_SECONDS = 1
# A request that got no answer may be stored after its payment, which the lookback still finds.
_PAID = (
    '{ name = "paid", wait_for = { webhook = "payments", key = "${trigger.json.order}", '
    'timeout = "${trigger.json.timeout}", lookback = "1h" } }'
)


def _act(step):
    return f'{{ name = "{step}", python = "steps:act", args.step = "{step}" }}'


def _keyed(name, concurrency, *steps, lanes=1, more=""):
    listed, webhook = f"[{', '.join(steps)}]", f"{_KEY}\nlanes = {lanes}"
    return flow(name, _COMMON, f"concurrency = {concurrency}", more, steps=listed, webhook=webhook)


def toml(partner_url):
    post = f'{{ http = {{ url = "{partner_url}", body = "${{trigger.id}}" }} }}'
    nap = '{ name = "nap", sleep = "50ms" }'
    cart = (_act("reserve"), _PAID, _READ_RESULT, _act("decide"), nap, _READ_RESULT, _ASYNC)
    return (
        '[variables]\nsecret = { type = "secret", env = "CHAOS_SECRET" }\n'
        + f'[policies]\ndedupe_window = "{DEDUPE_SECONDS}s"\n'
        + _keyed("orders", 48, _ASYNC, lanes=3)
        + _keyed("invoices", 24, _SYNC)
        + _keyed("shipments", 64, post, '{ python = "steps:act_twice" }', _ASYNC, lanes=2)
        + _keyed("parcels", 64, _act("weigh"), _act("label"), _SYNC, more="auto_commit = true")
        + _keyed("carts", 24, *cart, lanes=2)
        + '[webhooks.payments]\npath = "payments"\npublic = true\nkey = "json:order"\nlanes = 2\n'
        + _keyed("counters", 8, _COUNT, _ASYNC, lanes=2)
        + _keyed("tallies", 8, _COUNT, _SYNC, more="auto_commit = true")
        + f"[topics.counted]\n{_KEY}\nlanes = 2\n"
        + f'[flows.listener]\ntopic = "counted"\nconcurrency = 8\nsteps = [{_HEAR}]\n{_COMMON}\n'
        + flow("ledger", _COMMON, steps=f"[{_SYNC}]")
        + url_flow("calls", _COMMON, steps=f"[{_SYNC}]", trigger='when_busy = "queue"')
        + f'[flows.ticks]\nschedule = {{ every = "1s" }}\nsteps = [{_SYNC}]\n{_COMMON}\n'
    )
