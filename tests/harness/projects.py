"""A project that uses many keys of the file."""

from tests.harness.stack import flow

PROJECT = (
    'timezone = "Europe/Berlin"\n'
    '[variables]\nkey = { type = "secret", env = "SHOP_KEY" }\n'
    '[readers.audit]\ntoken = "literal-reader-token"\nflows = []\n'
    '[webhooks.hidden]\ntoken = "literal-hook-token"\n'
    '[webhooks.signed]\nverify = { scheme = "github", secret = "${key}" }\n'
    + flow("good", 'retry = { for = "1h", max_delay = "1m" }', "variables.someName.default = 'a'")
    + '[flows.nightly]\nschedule = { cron = "0 3 * * *" }\nurl_trigger = { token = "${key}" }\n'
    'steps = [{ command = ["true"] }]\n'
)
