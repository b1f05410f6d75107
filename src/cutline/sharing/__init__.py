"""Publishing a model on the Hugging Face hub."""
