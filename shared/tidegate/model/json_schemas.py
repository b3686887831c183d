"""Generates the JSON Schemas and the AsyncAPI document from the types that Tidegate uses."""

import re
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import msgspec

from tidegate.model import cloudevents, subjects
from tidegate.project.definitions import Project, Topic

_DRAFT = "https://json-schema.org/draft/2020-12/schema"
_LANE_EVENTS = ["RunStarted", "RunProgressed", "RunFinished", "TriggersSkipped", "LaneRestated"]
CHANNELS = {
    "tidegate.definitions": ["DefinitionsChanged"],
    "tidegate.discards": ["TriggersDiscarded", "DiscardsForgotten"],
    "tidegate.flows.{flow}": ["FlowActivated", "FlowDeactivated", "RetryRequested"],
    "tidegate.webhooks.{webhook}": ["WebhookDeactivated", "WebhookDeleted"],
    "tidegate.triggers.webhook.{webhookId}.{lane}": ["TriggerReceived", "TriggerWoken"],
    "tidegate.triggers.flow.{flowId}.{queue}": [
        "TriggerReceived",
        "RunDue",
        "TickSkipped",
        "TriggerWoken",
    ],
    "tidegate.triggers.delayed.{flowId}.{triggerId}": ["TriggerReceived", "DelayEnded"],
    subjects.LOST: ["SequenceFilled"],
    subjects.SETTLED: ["PausesSettled"],
    "tidegate.runs.{flow}.{flowId}.{lane}": _LANE_EVENTS,
    "tidegate.output.{flow}.{flowId}": ["OutputLogged", "ResultsStored"],
    "tidegate.journals.{owner}.{flowId}.{number}": ["StepsJournalled"],
    "tidegate.outbox.emitted.{flowId}": ["EventsEmitted"],
    "tidegate.outbox.staged.{flowId}": ["EventsStaged"],
    "tidegate.triggers.relayed.{flowId}.0": ["OutboxRelayed"],
    "tidegate.state.{part}.{flowId}": ["StatesSaved", "StatesRestated"],
    subjects.PAUSED: ["TriggerPaused"],
    subjects.PAUSES_ENDED: ["PausesEnded"],
    "tidegate.parked.trigger.{flowId}.{triggerId}": ["TriggerParked", "ParkingEnded"],
    "tidegate.cancels.{runId}": ["CancelRequested"],
    subjects.ACTS: ["Acted"],
    subjects.ERASED: ["TriggersErased"],
    subjects.ERASURE_PROGRESS: ["ErasureProgressed"],
    "tidegate.usage.{month}": ["RunCounted"],
    "tidegate.retention": ["PayloadsExpired", "HistoryExpired", "TriggersWrittenOff", "LogDamaged"],
}

Json = dict[str, Any]


def snake(name: str) -> str:
    return re.sub(r"[A-Z]", lambda match: f"_{match[0].lower()}", name)


def project() -> Json:
    """Returns the schema of `tidegate.toml` for editors: snake_case keys, and no unknown ones."""
    schema = msgspec.json.schema(Project)
    for definition in schema["$defs"].values():
        fields = {snake(key): value for key, value in definition["properties"].items()}
        definition.update(properties=fields, additionalProperties=False)
    return {"$schema": _DRAFT, **schema}


def _documents(reference: str) -> tuple[dict[str, Json], dict[str, Json]]:
    """Returns the schema of each type's whole CloudEvent, and the schemas that they refer to."""
    kinds = sorted(cloudevents.event_types(), key=lambda kind: kind.__name__)
    references, components = msgspec.json.schema_components(kinds, ref_template=reference)
    documents = {}
    for kind, data in zip(kinds, references, strict=True):
        name = kind.__name__
        fields = {
            "specversion": {"const": "1.0"},
            "id": {"type": "string"},
            "source": {"type": "string"},
            "type": {"const": name},
            "time": {"type": "string", "format": "date-time"},
            "datacontenttype": {"const": "application/json"},
            "data": data,
        }
        documents[name] = {"type": "object", "properties": fields, "required": list(fields)}
    return documents, components


def events() -> Json:
    documents, components = _documents("#/$defs/{name}")
    return {"$schema": _DRAFT, "oneOf": list(documents.values()), "$defs": components}


def asyncapi(topics: Mapping[str, Topic] | None = None) -> Json:
    documents, components = _documents("#/components/schemas/{name}")
    channels = {
        re.sub(r"\.\{\w+\}", "", address).removeprefix("tidegate.").replace(".", "-"): {
            "address": address,
            "parameters": {name: {} for name in re.findall(r"\{(\w+)\}", address)},
            "messages": {kind: {"$ref": f"#/components/messages/{kind}"} for kind in kinds},
        }
        for address, kinds in CHANNELS.items()
    }
    for name, topic in (topics or {}).items():
        fields = {"specversion": {"const": "1.0"}, "type": {"const": name}, "data": {}}
        documents[f"topic-{name}"] = {
            "type": "object",
            "properties": fields,
            "required": list(fields),
        }
        channels[f"topic-{name}"] = {
            "address": subjects.topic(name),
            "description": topic.description or f"The events of the topic {name}.",
            "messages": {name: {"$ref": f"#/components/messages/topic-{name}"}},
        }
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "Tidegate's events", "version": version("tidegate")},
        "defaultContentType": "application/cloudevents+json",
        "channels": channels,
        "operations": {
            name: {"action": "send", "channel": {"$ref": f"#/channels/{name}"}} for name in channels
        },
        "components": {
            "messages": {kind: {"name": kind, "payload": body} for kind, body in documents.items()},
            "schemas": components,
        },
    }
