import json

import rig


def queries():
    """Those of the Grafana dashboard, with a value for each of its variables."""
    panels = json.loads((rig.CLONE / "docs" / "dashboard.json").read_bytes())["panels"]
    expressions = [target["expr"] for panel in panels for target in panel["targets"]]
    return [expression.replace("$__rate_interval", "5m").replace("$model", ".*") for expression in expressions]
