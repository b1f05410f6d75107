"""Decoding on a GPU: beam search on the device, over a static key-value cache."""
