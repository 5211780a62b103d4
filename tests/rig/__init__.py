"""What the tests and the scripts share: tiny models, engines, servers, seeded cases and stand-ins for a GPU.

pytest finds this package through `pythonpath` in pyproject.toml, and a script through the link scripts/rig.
"""

from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
CLONE = TESTS.parent
STORED = TESTS / "stored"
