"""Caption tokenization, with and without tokens copied from OCR."""
