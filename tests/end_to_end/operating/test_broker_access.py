"""A broker that asks for TLS, a client certificate and a credentials file."""

import base64
import contextlib
import json
import os
import subprocess

import nkeys
import pytest

from tests.harness.brokers import LocalBroker
from tests.harness.stack import flow

UNLIMITED = dict.fromkeys(("subs", "data", "payload", "conn", "mem_storage", "disk_storage"), -1)


def key(prefix):
    return nkeys.from_seed(nkeys.encode_seed(os.urandom(32), prefix))


def jwt(issuer, subject, kind, **claims):
    def part(raw):
        return base64.urlsafe_b64encode(raw).rstrip(b"=").decode()

    body = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode()}
    body["nats"] = {"type": kind, "version": 2, **claims}
    head = {"typ": "JWT", "alg": "ed25519-nkey"}
    signed = ".".join(part(json.dumps(piece).encode()) for piece in (head, body))
    return f"{signed}.{part(issuer.sign(signed.encode()))}"


def certificate(path):
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout - -addext"
    path.write_bytes(
        subprocess.check_output(
            [*request.split(), "subjectAltName=IP:127.0.0.1"], stderr=subprocess.DEVNULL
        )
    )
    return path


@pytest.fixture
def guarded(tmp_path):
    operator, user = key(nkeys.PREFIX_BYTE_OPERATOR), key(nkeys.PREFIX_BYTE_USER)
    system, account = key(nkeys.PREFIX_BYTE_ACCOUNT), key(nkeys.PREFIX_BYTE_ACCOUNT)
    accounts = {
        system.public_key.decode(): jwt(operator, system, "account"),
        account.public_key.decode(): jwt(operator, account, "account", limits=UNLIMITED),
    }
    parts = {
        "NATS USER JWT": jwt(account, user, "user", **UNLIMITED),
        "USER NKEY SEED": user.seed.decode(),
    }
    creds, pem = tmp_path / "user.creds", certificate(tmp_path / "both.pem")
    creds.write_text(
        "".join(
            f"-----BEGIN {n}-----\n{text}\n------END {n}------\n\n" for n, text in parts.items()
        )
    )
    config = (
        f'operator: "{jwt(operator, operator, "operator")}"\nresolver: MEMORY\n'
        f"system_account: {system.public_key.decode()}\nresolver_preload: {json.dumps(accounts)}\n"
        f'tls {{ cert_file: "{pem}", key_file: "{pem}", ca_file: "{pem}", verify: true }}'
    )
    with contextlib.closing(LocalBroker(tmp_path / "broker", more=config)) as broker:
        broker.flags = ["--nats", f"tls://127.0.0.1:{broker.port}", "--nats-creds", creds]
        broker.flags += ["--nats-cert", pem, "--nats-ca", pem]
        yield broker


def test_services_and_backups_use_tls_and_credentials(project, guarded):
    stack = project(flow("orders")).up(*guarded.flags, "--nats-monitor", guarded.monitor)
    assert stack.settled(stack.send("orders"))["status"] == "SUCCESS"
    assert "Triggers: 1" in stack.cli("backup", "log.zip", *guarded.flags)
    stranger = certificate(stack.folder / "stranger.pem")
    assert "certificate verify failed" in stack.cli(
        "backup", "x.zip", *guarded.flags[:-1], stranger, ok=False
    )
    assert "PEM" in stack.cli("backup", "x.zip", *guarded.flags[:-1], "tidegate.toml", ok=False)
