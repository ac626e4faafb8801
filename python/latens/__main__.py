"""`python -m latens` is the `latens` command."""

from latens.cli import main

main()
