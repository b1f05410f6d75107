"""Caption metrics, the bootstrap, clustering, and the `score` and `evaluate` commands."""
