"""What `generate` does unless told otherwise. `latens --help` shows these without importing torch."""

MAX_TOKENS = 256
TEMPERATURE = 0.7
