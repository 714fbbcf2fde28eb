"""Which files are generated, and their text."""

from __future__ import annotations

import json
from pathlib import Path

from grafana_foundation_sdk.builders.dashboard import Dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder

from . import cost, guard, recording, tools

ROOT = Path(__file__).parent.parent


def generated() -> dict[Path, str]:
    return {
        ROOT / "dashboards/json/cost.json": _as_json(cost.dashboard()),
        ROOT / "dashboards/json/tools.json": _as_json(tools.dashboard()),
        ROOT / "dashboards/json/guard.json": _as_json(guard.dashboard()),
        ROOT / "deploy/prometheus/recording.yml": recording.for_alerts_as_yaml(),
        ROOT / "deploy/prometheus/rollups.yml": recording.rollups_as_yaml(),
    }


def _as_json(dashboard: Dashboard) -> str:
    return json.dumps(dashboard.build(), cls=JSONEncoder, indent=2, sort_keys=True) + "\n"
