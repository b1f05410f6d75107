"""Image and text features: extraction, the on-disk cache and duplicate detection."""
