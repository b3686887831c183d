set positional-arguments

# List the tasks
default:
    @just --list

# Make .venv with the development tools
setup:
    scripts/setup dev

# Run the shop example
up *arguments:
    scripts/up "$@"

# Run the tests
test *arguments:
    scripts/test "$@"

# Run the tests with the outside broker in a container
test-docker *arguments:
    TIDEGATE_TEST_BROKER=docker scripts/test "$@"

# Check style, types and imports
lint:
    scripts/lint

# Format the code and fix what can be fixed
format: setup
    .venv/bin/ruff check --fix .
    .venv/bin/ruff format .

# Run all that CI runs
ci:
    .ci/run

# Run the benchmarks
bench *arguments:
    scripts/bench "$@"

# Break a cluster under load, and check the promises
chaos *arguments: setup
    .venv/bin/python -m chaos "$@"

# Build the wheel into dist/
wheel: setup
    .venv/bin/python -m build --wheel

# Pin the versions that are installed in .venv
pin:
    scripts/setup dev bench
    { head -n 1 constraints.txt; .venv/bin/pip freeze --exclude-editable; } > constraints.new
    mv constraints.new constraints.txt

# Start one broker and one of each service with Compose
compose: _credentials
    docker compose --profile single up --build --detach

# Start three brokers, two of each service and a proxy with Compose
compose-cluster: _credentials _certificate
    docker compose --profile cluster up --build --detach
    # nginx looks the gateways up only when it starts, and new containers may have new addresses.
    docker compose --profile cluster restart proxy

_credentials:
    test -f .env || (umask 077; python3 -c "import os, secrets; [print(f'{name}={secrets.token_hex(24)}') for name in ('NATS_PASSWORD', 'NATS_ROUTE_PASSWORD', 'TIDEGATE_ADMIN_TOKEN')]; print(f'TIDEGATE_USER={os.getuid()}:{os.getgid()}')" > .env)

_certificate:
    mkdir -p .tidegate/tls
    test -f .tidegate/tls/cert.pem || openssl req -x509 -newkey rsa:2048 -nodes -days 365 -subj /CN=localhost -addext subjectAltName=DNS:localhost,IP:127.0.0.1 -keyout .tidegate/tls/key.pem -out .tidegate/tls/cert.pem
