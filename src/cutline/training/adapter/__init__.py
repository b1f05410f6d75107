"""Training of a LoRA adapter on a pretrained vision-language model."""
