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

# Start the Compose stack, with generated credentials in .env
compose:
    test -f .env || (umask 077; python3 -c "import os, secrets; print(f'NATS_PASSWORD={secrets.token_hex(24)}\nTIDEGATE_ADMIN_TOKEN={secrets.token_hex(24)}\nTIDEGATE_USER={os.getuid()}:{os.getgid()}')" > .env)
    docker compose up --build --detach
