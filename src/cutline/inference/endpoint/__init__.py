"""Captioning with an OpenAI-compatible server."""
