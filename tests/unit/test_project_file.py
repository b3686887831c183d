import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidegate.basics.errors import Invalid
from tidegate.project import checks, conversion, project_file
from tidegate.project.definitions import Project
from tidegate_cli import step_code

FLOW = '[flows.a]\nsteps = [{ python = "shop:go" }]\n'
USER = 'token = "a-long-enough-token"\nrole = "viewer"\n'
FED = "[webhooks.w]\n" + FLOW + 'webhook = "w"\n'
SECRET = '[variables]\nkey = { type = "secret", env = "KEY" }\n'
TWILIO = '[webhooks.a]\nverify = { scheme = "twilio", secret = "${key}", url = "%s" }'


def http(keys):
    variables = SECRET + "host = { public = true }\n"
    return variables + step(f'{{ http = {{ url = "https://x", {keys} }} }}')


def oauth(url, secret):
    return http(f'auth = {{ token_url = "{url}", client_id = "app", client_secret = "{secret}" }}')


def step(text):
    return f"[flows.a]\nsteps = [{text}]\n"


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("[flows.a", "not valid TOML"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("[flow.a]", 'flow: unknown key; did you mean "flows"?'),
        (
            FLOW + 'max_runtme = "1m"',
            'flows.a.max_runtme: unknown key; did you mean "max_runtime"?',
        ),
        (FLOW + 'when = { "header:X-Api-Key" = "a" }', "never stored"),
        (FLOW + 'when = { "json:a" = { b = 1 } }', "takes text"),
        (FLOW + 'throttle = "10"', "is not a rate"),
        (FLOW + "batch.size = 5", "flows.a.batch: needs a `webhook` or a `topic`"),
        (FLOW + 'webhook = "t"\n[topics.t]', 'is a topic; write topic = "t"'),
        ('[webhooks.a]\nlabels = { order = "id" }', "webhooks.a.labels.order: "),
        ('[topics.a]\nlabels = { "a:b" = "json:id" }', "topics.a.labels.a:b"),
        ("[webhooks.a]\n" + "".join(f'labels.l{n} = "body"\n' for n in range(11)), "at most 10"),
        (f"[users.admin]\n{USER}", "stands for whoever has the admin token"),
        (f"[users.a]\n{USER}[users.b]\n{USER}", "users.a has it too"),
        (FED + "batch.size = 10001", "flows.a.batch.size"),
        (FED + 'batch.size = 5\ndebounce.quiet = "1s"', "cannot go with `batch`"),
        (FED + 'debounce = { quiet = "1m", max_wait = "30s" }', "longer than `max_wait`"),
        (FED.replace("]\n", ']\nreply = "flow"\n', 1) + "batch.size = 5", "whose senders wait"),
        (step('{ sleep = "1s" }') + "batch.size = 5", "a batch cannot pause"),
        (step('{ emit.topic = "t" }') + "batch.size = 5", "only the newest trigger"),
        (step('{ command = ["cat", "${triggers.json}"] }'), "only a flow with `batch`"),
        (FLOW + 'retry = { four = "1h" }', 'did you mean "for"?'),
        (FLOW + 'on_failure = "a"', "in a loop"),
        (FLOW + 'schedule.every = "1h"\nvariables.x.required = true', "no tick can give"),
        ('[webhooks.a]\nverify = { scheme = "github", secret = "plain" }', "a secret variable"),
        (SECRET + '[webhooks.a]\nverify = { scheme = "hmac", secret = "${key}" }', "header: is"),
        ("[webhooks.a]\nlanes = 8", "key: is needed"),
        (SECRET + step('{ respond = { body = "${key}" } }'), "cannot hold a secret"),
        (FLOW + "max_runtime = 30", 'not a number; a duration is written like "90s"'),
        (FLOW + 'max_runtime = "30"', 'flows.a.max_runtime: "30" is not a duration'),
        (FLOW + 'max_runtime = "0s"', "more than zero"),
        (FLOW + 'auto_commit = "yes"', "flows.a.auto_commit: must be true or false, not text"),
        (FLOW + 'webhook = "ordres"\n[webhooks.orders]', 'did you mean "orders"?'),
        (FLOW + 'secrets = ["nope"]', 'flows.a.secrets: there is no project variable "nope"'),
        ("[flows.a]", "flows.a.steps: is missing"),
        (step(""), "flows.a.steps: a flow has 1 to"),
        (step("{}"), "flows.a.steps[0]: a step has exactly one of"),
        (
            step('{ pyhton = "a:b" }'),
            'flows.a.steps[0].pyhton: unknown key; did you mean "python"?',
        ),
        (step('{ python = "shop.go" }'), '"module:function"'),
        (step('{ command = "ls -l" }'), "command: must be a list, not text"),
        (step("{ command = [] }"), "needs the program"),
        (step('{ command = ["echo", "${HOME}"] }'), 'no variable "HOME"; write "$${"'),
        (step('{ command = ["echo", "${open"] }'), "is not closed"),
        (SECRET + step('{ http = { url = "https://x/${kye}" } }'), 'did you mean "key"?'),
        (step('{ http = { url = "example.com" } }'), "http.url: must start with https://"),
        (step('{ http = { url = "https://x", method = "PSOT" } }'), 'did you mean "POST"?'),
        (step('{ http = { url = "https://x", body = { a = nan } } }'), "body.a: nan is not"),
        (
            SECRET
            + "host = { public = true }\n"
            + step('{ http = { url = "https://${host}/${key}" } }'),
            "allow_hosts: is needed",
        ),
        (http("ok = [99]"), "ok[0]: 99 is not between 200 and 599"),
        (http("ok = [409], retry_on = [409]"), "retry_on: 409 is in ok too"),
        (http('auth = { user = "u", password = "hunter2" }'), "must come from a secret variable"),
        (http('auth = { user = "u", password = "${host}" }'), "must come from a secret variable"),
        (http('auth = { user = "u", password = "${kye}" }'), 'did you mean "key"?'),
        (http('auth = { user = "u", client_id = "app" }'), "auth: takes user and password, or"),
        (http("auth = {}"), "auth: takes user and password, or"),
        (http('auth = { user = "u" }, headers.authorization = "a"'), "auth: cannot go with"),
        (oauth("https://x", "hunter2"), "client_secret: must come from a secret variable"),
        (oauth("x/token", "${key}"), "token_url: must start with https://"),
        (oauth("https://${host}/token", "${key}"), "allow_hosts: is needed"),
        (http('body = "€", headers.Content-Type = "a/b; charset=latin1"'), "U+20AC"),
        (
            step('{ respond = { body = "a", headers.Content-Type = "a/b; charset=latn" } }'),
            'unknown charset, "latn"',
        ),
        (FLOW.replace("flows.a", 'flows."a.>"'), "a name is up to 64"),
        ('timezone = "Europe/Berlim"', 'did you mean "Europe/Berlin"?'),
        ('timezone = "../x"', "is not a time zone"),
        ('[webhooks.a]\npath = "a"', "webhooks.a.path: anyone can guess"),
        ('[webhooks.a]\npath = "a b"\npublic = true', "webhooks.a.path: must be like"),
        ('[webhooks]\na = {path="x", public=true}\nb = {path="x", public=true}', "already taken"),
        ('[webhooks.a]\ntoken = ""', "token: is empty"),
        ('[webhooks.a]\ntoken = "${plain}"\n[variables.plain]', "no secret project variable"),
        (SECRET + '[webhooks.a]\ntoken = "x${key}"', "a literal or one secret"),
        ('[webhooks.a]\nmax_body = "lots"', "is not a size"),
        (
            '[variables]\na = "x"',
            "variables.a: must be a table, not text; its keys are type, default",
        ),
        ('[variables.a]\ntype = "secrte"', 'did you mean "secret"?'),
        ('[variables.a]\ntype = "secret"', "needs either env or file"),
        ('[variables.a]\ntype = "secret"\nenv = "A"\npublic = true', "cannot be public"),
        ('[variables.a]\ntype = "secret"\ndefault = "x"', "has no default"),
        ('[variables.a]\ntype = "number"\ndefault = "1"', 'does not fit type = "number"'),
        ("[variables]\nid = {}\nID = {}", "already taken"),
        (SECRET + FLOW + 'variables.b = { default = "${key}", public = true }', "holds a secret"),
        ('[policies]\ndedupe_window = "10ms"', "dedupe_window: must be at least 1s"),
        *(
            (SECRET + TWILIO % url, "verify.url: must be like")
            for url in ("https://a.example:80a/x", "https://a.example/x?y=1", "ftp://a", "http://[")
        ),
    ],
    ids=lambda value: value[-40:],
)
def test_a_fault_is_named_with_its_path(toml, message):
    with pytest.raises(Invalid) as refused:
        project_file.parse(toml)
    assert message in str(refused.value)


def test_all_faults_are_reported_at_once_and_no_token_is_repeated():
    with pytest.raises(Invalid) as refused:
        project_file.parse('[webhooks.a]\ntoken = 987654321\npth = "a"')
    assert [fault.path for fault in refused.value.faults] == ["webhooks.a.token", "webhooks.a.pth"]
    assert "987654321" not in str(refused.value)


def test_a_literal_token_is_kept_only_as_a_hash():
    token = project_file.parse('[webhooks.a]\ntoken = "hunter2"').webhooks["a"].token
    assert token == "sha256:" + hashlib.sha256(b"hunter2").hexdigest()


def test_a_file_saved_on_windows_means_the_same(tmp_path):
    toml = FLOW + 'description = """Größen\nund mehr"""\n'
    (tmp_path / "tidegate.toml").write_bytes(toml.replace("\n", "\r\n").encode("utf-8-sig"))
    assert project_file.load(tmp_path) == project_file.parse(toml)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused_with_the_fix(tmp_path, encoding):
    (tmp_path / "tidegate.toml").write_text(FLOW + "# Größen", encoding)
    with pytest.raises(Invalid, match="save it as UTF-8"):
        project_file.load(tmp_path)


WORDS = "flows webhooks variables a steps http url command python type default token path body"
KEYS = st.sampled_from(WORDS.split())
TEXTS = st.sampled_from(["${a}", "${", "secret", "json", "a:b", "https://${a}/"]) | st.text()
DOCUMENTS = st.recursive(
    TEXTS | st.integers() | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
)


@given(DOCUMENTS, st.sampled_from(["flows", "webhooks", "variables", "steps"]))
def test_any_document_is_accepted_or_refused_but_never_crashes(inner, place):
    document = {"flows": {"a": {"steps": [inner]}}} if place == "steps" else {place: {"a": inner}}
    try:
        checks.check(conversion.convert(document, Project, camel=True))
    except Invalid as refused:
        assert all(fault.path for fault in refused.faults)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{ python = "shop:go" }, { python = "json:dumps" }, { command = ["ls"] }', None),
        ('{ python = "shpo:go" }', 'did you mean "shop"?'),
        ('{ python = "shop:goo" }', 'did you mean "go"?'),
        ('{ python = "broken:go" }', "line 1"),
        ('{ python = "email:go" }', "rename your file"),
        ('{ command = ["./absent.sh"] }', "there is no ./absent.sh"),
        ('{ command = ["./shop.py"] }', "chmod +x"),
        ('{ command = ["shop.py"] }', 'write "./shop.py"'),
    ],
)
def test_step_code_is_checked_without_running_it(tmp_path, text, message):
    for name in ("shop", "email"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit\ndef go(ctx): ...")
    (tmp_path / "broken.py").write_text("def go(")
    faults = [fault.message for fault in step_code.check(project_file.parse(step(text)), tmp_path)]
    assert [message in fault for fault in faults] == ([True] if message else [])
