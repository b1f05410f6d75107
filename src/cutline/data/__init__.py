"""Reading, splitting and writing datasets, and decoding their images."""
