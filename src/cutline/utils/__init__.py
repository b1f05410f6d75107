"""Shared infrastructure: atomic output, caching, resuming, devices and parallelism."""
