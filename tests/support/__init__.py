"""What tests share: cases, float64 references, and stand-ins. No test imports another."""
