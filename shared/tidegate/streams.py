"""Declares the streams, one for each lifetime. Events never expire by age."""

from dataclasses import replace

from nats.js import JetStreamContext
from nats.js.api import DiscardPolicy, RePublish, StorageType, StreamConfig
from nats.js.errors import NotFoundError

from tidegate import subjects
from tidegate.definitions import Policies
from tidegate.ids import short_id
from tidegate.settings import CannotStart
from tidegate.units import GIB, seconds

DEFINITIONS = "TIDEGATE_DEFINITIONS"
TRIGGERS = "TIDEGATE_TRIGGERS"
RUNS = "TIDEGATE_RUNS"
HEARTBEATS = "TIDEGATE_HEARTBEATS"
METERS = "TIDEGATE_METERS"
PAYLOAD_BUCKET = "tidegate-payloads"
DEFINITION_BUCKET = "tidegate-definitions"

DEFAULT_MAX_STORE = 8 * GIB
# Tells one log from another, so that nothing read from an earlier one is trusted.
LOG_ID = "tidegate.log"


def bucket_stream(bucket: str) -> str:
    return f"OBJ_{bucket}"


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
    # Only what senders fill is capped, so outcomes can be written when new work is refused.
    return [
        replace(
            _events(
                DEFINITIONS,
                subjects.DEFINITIONS,
                subjects.DISCARDS,
                "tidegate.flows.>",
                "tidegate.webhooks.>",
            ),
            metadata={LOG_ID: short_id()},
        ),
        replace(
            _events(TRIGGERS, subjects.ALL_QUEUES),
            max_bytes=max_store // 2,
            duplicate_window=seconds(Policies().dedupe_window),
        ),
        _events(
            RUNS,
            subjects.ALL_RUNS,
            "tidegate.output.>",
            subjects.cancel("*"),
            subjects.usage("*"),
            subjects.ALL_PARKED,
            subjects.RETENTION,
        ),
        replace(_bucket(PAYLOAD_BUCKET), max_bytes=max_store // 2),
        _bucket(DEFINITION_BUCKET),
        _latest_only(HEARTBEATS, subjects.heartbeat("*"), "1h"),
        _latest_only(METERS, subjects.meter("*", ">"), "2d"),
    ]


async def _exists(js: JetStreamContext, name: str) -> bool:
    try:
        await js.stream_info(name)
    except NotFoundError:
        return False
    return True


async def declare(js: JetStreamContext, max_store: int | None, replicas: int) -> None:
    """Creates what is missing. An existing stream changes only its cap, and only if asked."""
    # The definitions are made first but restored last.
    if await _exists(js, RUNS) and not await _exists(js, DEFINITIONS):
        raise CannotStart(
            "a restore into this broker has not finished; if it was cut off, empty the broker's "
            "store and restore again"
        )
    for config in _configs(max_store or DEFAULT_MAX_STORE):
        try:
            existing = await js.stream_info(config.name or "")
        except NotFoundError:
            await js.add_stream(replace(config, num_replicas=replicas))
            continue
        if max_store and config.max_bytes:
            # A cap below the stream's size would make the broker delete its oldest events.
            cap = max(config.max_bytes, existing.state.bytes)
            if cap != existing.config.max_bytes:
                await js.update_stream(replace(existing.config, max_bytes=cap))


async def set_dedupe_window(js: JetStreamContext, window: float) -> None:
    config = (await js.stream_info(TRIGGERS)).config
    if config.duplicate_window != window:
        await js.update_stream(replace(config, duplicate_window=window))
