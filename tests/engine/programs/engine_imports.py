"""Imports the engine without the package's front door, and prints what it should not have brought in."""

import importlib
import importlib.util
import json
import pkgutil
import sys

sys.modules["otel_claude"] = importlib.util.module_from_spec(importlib.util.find_spec("otel_claude"))
for found in pkgutil.iter_modules(importlib.import_module("otel_claude.engine").__path__, "otel_claude.engine."):
    importlib.import_module(found.name)
ours = tuple(f"otel_claude.{name}" for name in ("clients", "context", "frameworks", "observers", "telemetry"))
print(json.dumps([name for name in sys.modules if name.startswith(("anthropic", "opentelemetry", "httpx", *ours))]))
