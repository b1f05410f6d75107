"""Resumable batch jobs: their inputs, their journal, and running them on Ray."""
