"""The decoder behind `latens.Model`. Nothing is imported here, so that `latens --help` needs no torch."""
