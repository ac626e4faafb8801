"""Other libraries' entry points, on Latens. None imports its original. docs/drop-ins.md is the manual."""
