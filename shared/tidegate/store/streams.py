"""Declares the streams, one for each lifetime. Events never expire by age."""

from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version

from nats.js import JetStreamContext
from nats.js.api import DiscardPolicy, RePublish, StorageType, StreamConfig, StreamInfo
from nats.js.errors import NotFoundError

from tidegate.basics.errors import CannotStart
from tidegate.basics.ids import short_id
from tidegate.basics.units import GIB, seconds
from tidegate.model import subjects
from tidegate.project.definitions import Project
from tidegate.store.errors import as_unavailable
from tidegate.store.log import TIMEOUT, Log

DEFINITIONS = "TIDEGATE_DEFINITIONS"
TRIGGERS = "TIDEGATE_TRIGGERS"
RUNS = "TIDEGATE_RUNS"
HEARTBEATS = "TIDEGATE_HEARTBEATS"
# The stream and its subjects keep the word "meters", which is part of the stored format.
SHARED_VALUES = "TIDEGATE_METERS"
PAYLOAD_BUCKET = "tidegate-payloads"
DEFINITION_BUCKET = "tidegate-definitions"
# A trigger that pauses has a copy of its large body here, which a full store must not refuse.
COPY_BUCKET = "tidegate-copies"
BODY_BUCKETS = (PAYLOAD_BUCKET, COPY_BUCKET)

DEFAULT_MAX_STORE = 8 * GIB
# This metadata key holds the log's id, so that nothing read from an earlier log is trusted.
LOG_ID = "tidegate.log"
# Raise this when an earlier release would misread what is stored. Format 1 stored no number.
FORMAT = 2
_FORMAT_KEY = "tidegate.format"


def bucket_stream(bucket: str) -> str:
    return f"OBJ_{bucket}"


_BUCKET_STREAMS = map(bucket_stream, (*BODY_BUCKETS, DEFINITION_BUCKET))
ALL = (DEFINITIONS, TRIGGERS, RUNS, HEARTBEATS, SHARED_VALUES, *_BUCKET_STREAMS)


def check_format(metadata: Mapping[str, str]) -> None:
    """Refuses a log that a newer release wrote, by the metadata of the definitions stream."""
    found = metadata.get(_FORMAT_KEY, "1")
    if not (found.isdecimal() and int(found) <= FORMAT):
        raise CannotStart(
            f"the log has format {found}, and Tidegate {version('tidegate')} reads formats up to "
            f"{FORMAT}; install the newer release that wrote it"
        )


def _stream(name: str, *captured: str) -> StreamConfig:
    return StreamConfig(
        name=name,
        subjects=list(captured),
        storage=StorageType.FILE,
        discard=DiscardPolicy.NEW,
        allow_direct=True,
    )


def _events(name: str, *captured: str) -> StreamConfig:
    announce = RePublish(src=">", dest=subjects.stored(name), headers_only=True)
    return replace(_stream(name, *captured), republish=announce, allow_atomic=True)


def _bucket(bucket: str) -> StreamConfig:
    stream = _stream(bucket_stream(bucket), f"$O.{bucket}.C.>", f"$O.{bucket}.M.>")
    return replace(stream, allow_rollup_hdrs=True)


def _latest_only(name: str, captured: str, kept: str) -> StreamConfig:
    stream = _stream(name, captured)
    return replace(stream, discard=DiscardPolicy.OLD, max_msgs_per_subject=1, max_age=seconds(kept))


def _configs(max_store: int) -> list[StreamConfig]:
    states = ("tidegate.flows.>", "tidegate.webhooks.>")
    definitions = _events(DEFINITIONS, subjects.DEFINITIONS, subjects.DISCARDS, *states)
    triggers = _events(TRIGGERS, subjects.ALL_QUEUES, subjects.ALL_TOPICS)
    of_runs = (subjects.ALL_RUNS, subjects.ALL_OUTPUT, subjects.cancel("*"), subjects.usage("*"))
    of_triggers = (
        subjects.ALL_PARKED,
        subjects.ALL_PAUSES,
        subjects.ALL_JOURNALS,
        subjects.ALL_OUTBOXES,
        subjects.ALL_STATES,
        subjects.ALL_ERASURES,
    )
    # Only what senders fill is capped, so outcomes can be written when new work is refused.
    return [
        replace(definitions, metadata={LOG_ID: short_id(), _FORMAT_KEY: str(FORMAT)}),
        replace(triggers, max_bytes=max_store // 2, duplicate_window=Project().dedupe_window),
        _events(RUNS, *of_runs, *of_triggers, subjects.RETENTION, subjects.ACTS),
        replace(_bucket(PAYLOAD_BUCKET), max_bytes=max_store // 2),
        _bucket(DEFINITION_BUCKET),
        _bucket(COPY_BUCKET),
        _latest_only(HEARTBEATS, subjects.heartbeat("*"), "1h"),
        _latest_only(SHARED_VALUES, subjects.shared_value("*", ">"), "2d"),
    ]


async def _existing(js: JetStreamContext, name: str) -> StreamInfo | None:
    try:
        return await js.stream_info(name)
    except NotFoundError:
        return None


async def declare(
    js: JetStreamContext, max_store: int | None, replicas: int, default_store: int | None = None
) -> None:
    """Creates missing streams. `max_store` sets the size caps; `default_store` only raises them."""
    # The definitions stream is created first but restored last, so its absence shows a restore.
    has_runs, definitions = await _existing(js, RUNS), await _existing(js, DEFINITIONS)
    if has_runs and not definitions:
        raise CannotStart(
            "a restore into this broker has not finished; if it was cut off, empty the broker's "
            "store and restore again"
        )
    if definitions:
        check_format(metadata := definitions.config.metadata or {})
        if metadata != (current := metadata | {_FORMAT_KEY: str(FORMAT)}):
            await js.update_stream(replace(definitions.config, metadata=current))
    for config in _configs(max_store or default_store or DEFAULT_MAX_STORE):
        existing = await _existing(js, config.name or "")
        if existing is None:
            await js.add_stream(replace(config, num_replicas=replicas))
            continue
        if set(config.subjects or ()) - set(existing.config.subjects or ()):
            existing = await js.update_stream(replace(existing.config, subjects=config.subjects))
        if config.max_bytes and (max_store or default_store):
            # A cap below the stream's size would make the broker delete its oldest events.
            least = existing.state.bytes if max_store else existing.config.max_bytes or 0
            if (cap := max(config.max_bytes, least)) != existing.config.max_bytes:
                await js.update_stream(replace(existing.config, max_bytes=cap))


async def set_dedupe_window(log: Log, window: float) -> None:
    js = log.client.jetstream(timeout=TIMEOUT)
    with as_unavailable():
        config = (await js.stream_info(TRIGGERS)).config
        if config.duplicate_window != window:
            await js.update_stream(replace(config, duplicate_window=window))
