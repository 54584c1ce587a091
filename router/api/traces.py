"""OpenTelemetry traces. A call's spans are all made at its end, from its record, and a thread exports them.

Only a front end with an `otlp_traces_endpoint` imports this.
"""

import os
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from router.api.records import Summary
from router.api.request_log import error_text
from router.json_types import Json

GRPC_PORT = 4317  # OTLP's own
MAX_CHOICES = 16  # that get spans of their own
FLUSH_MILLISECONDS = 2000


class Tracer:
    def __init__(self, endpoint: str, model_name: str) -> None:
        self._model_name = model_name
        resource = Resource.create({"service.name": "lapstrake"}).merge(OTELResourceDetector().detect())
        # Not the global provider, which is Ray's to set.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("lapstrake")

    def flush(self) -> None:
        self._provider.force_flush(FLUSH_MILLISECONDS)

    def trace(self, call: Summary) -> str | None:
        """Returns the trace's id, or None where it is not sampled."""

        def nanoseconds(at: float) -> int:
            return int((call.unix_time + (at - call.arrived_at)) * 1e9)

        root = self._tracer.start_span(
            f"POST {call.path}",
            context=TraceContextTextMapPropagator().extract(call.trace_headers, Context()),
            kind=SpanKind.SERVER,
            attributes=self._attributes(call),
            start_time=nanoseconds(call.arrived_at),
        )
        if not root.is_recording():
            return None
        inside = set_span_in_context(root, Context())

        def child(name: str, start: float, end: float, attributes: Json) -> None:
            span = self._tracer.start_span(name, inside, attributes=attributes, start_time=nanoseconds(start))
            span.end(nanoseconds(end))

        if call.submitted_at is not None:
            child("prepare", call.arrived_at, call.submitted_at, {})
        for index, phases in enumerate(call.phases[:MAX_CHOICES]):
            for phase in phases:
                attributes = {"lapstrake.choice": index, "lapstrake.route": phase.route, "lapstrake.cause": phase.cause}
                child(phase.name, phase.start, phase.end, _present(attributes))
        if call.status >= 500:
            root.set_status(StatusCode.ERROR, error_text(call))
        root.end(nanoseconds(call.ended_at))
        return format_trace_id(root.get_span_context().trace_id)

    def _attributes(self, call: Summary) -> Json:
        """By OpenTelemetry's conventions for HTTP and for generative AI, where they have a name."""
        return _present(
            {
                "http.request.method": "POST",
                "url.path": call.path,
                "http.response.status_code": call.status,
                "gen_ai.request.model": self._model_name,
                "gen_ai.request.choice.count": len(call.phases),
                "gen_ai.response.id": _encodable(call.response_id),
                "gen_ai.usage.input_tokens": call.tokens.prompt,
                "gen_ai.usage.cache_read.input_tokens": call.tokens.cached,
                "gen_ai.usage.output_tokens": call.tokens.generation,
                "lapstrake.request_id": call.request_id,
                "lapstrake.key": call.key,
                "lapstrake.end": call.end,
            }
        )


def _present(attributes: Json) -> Json:
    return {name: value for name, value in attributes.items() if value not in (None, "")}


def _encodable(text: str | None) -> str | None:
    """A client chooses its `rid`, and one lone surrogate would fail the export of a whole batch."""
    return text and text.encode(errors="replace").decode()


def _exporter(endpoint: str) -> SpanExporter:
    """Each protocol's exporter loads only where it is used. Both read headers and certificates from `OTEL_*`."""
    parts = urlsplit(endpoint)
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if parts.scheme.startswith("grpc") or (protocol == "grpc" if protocol else parts.port == GRPC_PORT):
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter

        address = parts.netloc if parts.port else f"{parts.netloc}:{GRPC_PORT}"
        return GrpcExporter(address, insecure=parts.scheme in ("grpc", "http"))

    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter

    return HttpExporter(endpoint if parts.path.strip("/") else parts._replace(path="/v1/traces").geturl())
