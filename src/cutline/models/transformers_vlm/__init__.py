"""The general path: any image-text-to-text checkpoint, run by transformers itself."""
