"""Saves and loads a copy of the catalog, so that a process need not replay every edit at start.

It is only a cache. One that is missing, damaged or of another release is passed over.
"""

import contextlib
import io
import zlib
from importlib.metadata import version

import msgspec

from tidegate.model.catalog import Catalog
from tidegate.store import streams
from tidegate.store.log import Log
from tidegate.store.objects import Gone, Objects

_NAME = "catalog"


class _Snapshot(msgspec.Struct):
    release: str
    # This covers the event at the catalog's revision, which a damaged log may have lost.
    checksum: int
    catalog: msgspec.Raw


def _release() -> str:
    return f"{version('tidegate')} {streams.FORMAT} {' '.join(Catalog.__dataclass_fields__)}"


async def _checksum(log: Log, revision: int) -> int:
    entry = await log.at(streams.DEFINITIONS, revision)
    return zlib.crc32(entry.data) if entry else -1


async def save(log: Log, catalog: Catalog) -> None:
    fields = {name: getattr(catalog, name) for name in Catalog.__dataclass_fields__}
    content = msgspec.Raw(msgspec.json.encode(fields))
    snapshot = _Snapshot(_release(), await _checksum(log, catalog.revision), content)
    document = msgspec.json.encode(snapshot)
    await Objects(log, streams.DEFINITION_BUCKET).put(_NAME, io.BytesIO(document))


async def load(log: Log) -> Catalog:
    """Returns the saved catalog, or an empty one if there is no usable snapshot."""
    with contextlib.suppress(Gone, msgspec.DecodeError):
        document = await Objects(log, streams.DEFINITION_BUCKET).get(_NAME)
        snapshot = msgspec.json.decode(document, type=_Snapshot)
        if snapshot.release == _release():
            catalog = msgspec.json.decode(snapshot.catalog, type=Catalog)
            if snapshot.checksum == await _checksum(log, catalog.revision):
                return catalog
    return Catalog()
