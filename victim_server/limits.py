"""The fixed limits on one request. Those on a single number are in `attention_core.numbers`."""

MAX_BODY_BYTES = 16 * 2**20
MAX_BATCH = 4096
DEFAULT_MAX_LENGTH = 256

# Parsed JSON can take 30 times the memory of its text, so its parts are counted first.
MAX_JSON_VALUES = 1_500_000
MAX_JSON_CONTAINERS = 200_000

# In the units of `victim_server.work`, about a microsecond each.
MAX_WORK = 10_000_000
MAX_SEQUENCE_WORK = 1_000_000  # a sequence cannot be cut into steps
STEP_WORK = 40_000

BODY_SECONDS = 60.0  # for the body to arrive
