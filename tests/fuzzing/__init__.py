"""A seeded fuzzer of models and of API calls. Run it with: python tests/fuzz.py --help"""

import os

# As in conftest.py, which the command line does not go through.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
