"""Finds a nats-server that is new enough, or fetches one into the user's cache."""

import fcntl
import hashlib
import http.client
import io
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from pathlib import Path

from tidegate.basics.errors import CannotStart
from tidegate.service import broker_version

RELEASE = f"v{broker_version.OLDEST_VERSION}"
RELEASES = "https://github.com/nats-io/nats-server/releases/download"
_ARCHITECTURES = {"x86_64": "amd64", "amd64": "amd64", "aarch64": "arm64", "arm64": "arm64"}
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_DOWNLOAD_SECONDS = 300


class FetchFailed(Exception):
    pass


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tidegate"


def find() -> Path:
    if chosen := os.environ.get("TIDEGATE_NATS_SERVER"):
        path = Path(shutil.which(chosen) or chosen).absolute()
        if not (version := _version(path)):
            raise CannotStart(f"TIDEGATE_NATS_SERVER is {chosen}, which is not a nats-server")
        broker_version.check_version(version)
        return path
    if (on_path := shutil.which("nats-server")) and _new_enough(Path(on_path)):
        return Path(on_path)
    cached = cache_folder() / "nats-server"
    try:
        cached.parent.mkdir(parents=True, exist_ok=True)
        with cached.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not _new_enough(cached):
                _fetch(cached)
    except (OSError, FetchFailed) as error:
        raise CannotStart(
            f"cannot get a nats-server ({error}). Put {RELEASE} or later on "
            "PATH, or set TIDEGATE_NATS_SERVER to its path"
        ) from None
    return cached


def _version(path: Path) -> tuple[int, ...]:
    try:
        said = subprocess.run([path, "--version"], capture_output=True, text=True, check=False)
    except OSError:
        return ()
    return broker_version.parse_version(said.stdout) if "nats-server" in said.stdout else ()


def _new_enough(path: Path) -> bool:
    return broker_version.is_new_enough(_version(path))


def _fetch(target: Path) -> None:
    failures = []
    sources = [("Debian's build", from_debian)] if _is_debian() else []
    for name, fetch in (*sources, (f"the NATS project's release {RELEASE}", from_release)):
        print(f"Fetching nats-server, {name}, once into {target.parent}", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            try:
                binary = fetch(Path(folder))
                if not _new_enough(binary):
                    raise FetchFailed("it is too old, or does not run here")
            except (OSError, FetchFailed, subprocess.TimeoutExpired, tarfile.TarError) as error:
                failures.append(f"{name}: {error}")
                continue
            binary.replace(target)
            return
    raise FetchFailed("; ".join(failures))


def _is_debian() -> bool:
    return sys.platform == "linux" and _KEYRING.exists() and bool(shutil.which("apt-get"))


def from_debian(folder: Path) -> Path:
    """Takes unstable's package with a private apt state: signatures checked, no root needed."""
    for name in ("lists/partial", "cache/archives/partial", "none"):
        (folder / name).mkdir(parents=True)
    (folder / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {_mirror()} unstable main\n")
    private = {
        "Dir::Etc::sourcelist": folder / "sources.list",
        "Dir::Etc::sourceparts": folder / "none",
        "Dir::Etc::preferencesparts": folder / "none",
        "Dir::State::lists": folder / "lists",
        "Dir::State::status": os.devnull,
        "Dir::Cache": folder / "cache",
        "Acquire::Languages": "none",
    }
    # The machine's own update hooks would act on the system's lists.
    (folder / "apt.conf").write_text(
        "#clear APT::Update::Pre-Invoke;\n#clear APT::Update::Post-Invoke;\n"
        "#clear APT::Update::Post-Invoke-Success;\n#clear APT::Default-Release;\n"
    )
    apt = ["apt-get", "-qq", "-c", str(folder / "apt.conf")]
    apt += [word for key, value in private.items() for word in ("-o", f"{key}={value}")]
    _run([*apt, "update"], folder)
    _run([*apt, "download", "nats-server"], folder)
    _run(["dpkg", "-x", str(next(folder.glob("*.deb"))), "unpacked"], folder)
    return next(folder.glob("unpacked/usr/*bin/nats-server"), folder / "missing")


def _mirror() -> str:
    """Finds the machine's Debian mirror. `--no-release-info` lets it work before any update."""
    fields = "$(REPO_URI) $(RELEASE) $(COMPONENT)"
    targets = _run(["apt-get", "indextargets", "--no-release-info", "--format", fields], None)
    codename = platform.freedesktop_os_release().get("VERSION_CODENAME")
    suites = (codename, "stable", "oldstable", "testing", "unstable", "sid")
    found = [line.split() for line in targets.splitlines()]
    mirrors = [row[0] for row in found if len(row) == 3 and row[1] in suites and row[2] == "main"]
    if not mirrors:
        raise FetchFailed("apt has no Debian mirror set up")
    return min(mirrors, key=lambda mirror: not mirror.rstrip("/").endswith("debian"))


def _run(command: list[str], folder: Path | None) -> str:
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=_DOWNLOAD_SECONDS, check=False
    )
    if done.returncode:
        raise FetchFailed(done.stderr.strip() or f"{command[0]} failed")
    return done.stdout


def from_release(folder: Path, releases: str = RELEASES) -> Path:
    system, machine = platform.system().lower(), platform.machine().lower()
    name = f"nats-server-{RELEASE}-{system}-{_ARCHITECTURES.get(machine, machine)}"
    archive = _download(f"{releases}/{RELEASE}/{name}.tar.gz")
    sums = _download(f"{releases}/{RELEASE}/SHA256SUMS").decode().splitlines()
    if [hashlib.sha256(archive).hexdigest(), f"{name}.tar.gz"] not in map(str.split, sums):
        raise FetchFailed("the download does not match its published checksum")
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        member = tar.extractfile(f"{name}/nats-server")
        binary = folder / "nats-server"
        binary.write_bytes(member.read() if member else b"")
    binary.chmod(0o755)
    return binary


def _download(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=_DOWNLOAD_SECONDS) as reply:
            return bytes(reply.read())
    except http.client.HTTPException as error:
        raise FetchFailed(f"the download broke off: {error!r}") from None
