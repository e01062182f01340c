"""Each speed figure beside its peer and its limit: python benchmarks/speed [ROW ...]"""

import importlib
import os
import sys

ROWS = ("selection", "rounds", "superlink", "to_85", "steps", "audit", "start", "scaling", "link")

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
for row in sys.argv[1:] or ROWS:
    print(f"\n{row}", flush=True)
    importlib.import_module(row).main()
