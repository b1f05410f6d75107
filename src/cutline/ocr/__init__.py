"""OCR: text detection and recognition, and the word tokens that the decoder attends to."""
