"""Latens inside other libraries. Each module imports its library; `import latens` imports none."""
