"""Defaults of `generate` and `chat`, which `--help` shows without importing torch."""

MAX_TOKENS = 256
CHAT_MAX_TOKENS = 1024
TEMPERATURE = 0.7
