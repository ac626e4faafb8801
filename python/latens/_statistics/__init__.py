"""What a model's keys, queries and values are like, and the cache that suits them. See docs/transform.md."""
