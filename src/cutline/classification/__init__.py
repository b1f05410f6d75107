"""Image classification: the implementation of `cutline.classify`."""
