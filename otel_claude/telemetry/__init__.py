"""The table of metrics, and how spans and metrics leave the process: by OpenTelemetry, or by prometheus_client."""
