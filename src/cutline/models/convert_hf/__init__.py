"""Weight conversion from and to transformers checkpoints."""
