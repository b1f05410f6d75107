"""Reranking of sampled captions by their overlap with those of similar training images."""
