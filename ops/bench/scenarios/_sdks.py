"""Sets up the SDK that BENCH_SDK names. It does all its work, and then drops what it would send."""

import os

SDK = os.environ["BENCH_SDK"]

if SDK.startswith("Sentry"):
    import sentry_sdk

    class Dropping(sentry_sdk.Transport):
        def capture_envelope(self, envelope: sentry_sdk.envelope.Envelope) -> None:
            envelope.serialize()

    rate = 1 if SDK.endswith("traces") else None
    sentry_sdk.init("http://key@127.0.0.1/1", transport=Dropping, traces_sample_rate=rate)
elif SDK == "OpenTelemetry":
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(BatchSpanProcessor(SpanExporter()))
