"""Training of the compact model: a small decoder on an image encoder's features."""
