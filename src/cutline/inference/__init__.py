"""Model loading and caption generation. Importing this package does not import torch."""
