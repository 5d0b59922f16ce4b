from pathlib import Path

ROOT = Path(__file__).parent.parent
# Written by the first release. Every later one must open it, so it is never regenerated.
STORED = ROOT / "tests" / "report" / "plan-v1.json"
