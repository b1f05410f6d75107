"""The HTTP captioning server: the `serve` command."""
