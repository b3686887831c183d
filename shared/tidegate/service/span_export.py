"""Hands spans to the OpenTelemetry SDK, which takes its settings from `OTEL_*` variables."""

import os
from collections.abc import Mapping
from datetime import datetime

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tidegate.service.traces import Span


class Exporter(IdGenerator):
    def __init__(self, service: str) -> None:
        name = f"{os.environ.get('OTEL_SERVICE_NAME', 'tidegate')}-{service}"
        resource = Resource.create({"service.name": name})
        self._provider = TracerProvider(resource=resource, id_generator=self)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("tidegate")
        self._next = Span("", "")

    def generate_span_id(self) -> int:
        return int(self._next.id, 16)

    def generate_trace_id(self) -> int:
        return int(self._next.trace, 16)

    def emit(
        self,
        name: str,
        span: Span,
        parent: Span | None,
        times: tuple[datetime, datetime],
        attributes: Mapping[str, str | int],
        error: str | None,
        state: str | None,
    ) -> None:
        self._next = span
        carrier = {"traceparent": parent.traceparent, "tracestate": state or ""} if parent else {}
        context = TraceContextTextMapPropagator().extract(carrier, Context())
        began, ended = (int(time.timestamp() * 1e9) for time in times)
        sent = self._tracer.start_span(name, context, attributes=attributes, start_time=began)
        if error:
            sent.set_status(trace.StatusCode.ERROR, error)
        sent.end(ended)

    def flush(self) -> None:
        self._provider.force_flush(1000)
