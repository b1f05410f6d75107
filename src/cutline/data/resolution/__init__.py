"""The resolver, which matches every format's records to images and merges them into samples."""
