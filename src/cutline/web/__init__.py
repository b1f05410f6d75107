"""The listener, access checks and upload limits that `serve` and `review` share."""
