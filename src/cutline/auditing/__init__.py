"""The dataset audit: checks of images and captions, and a cleaned, split copy."""
