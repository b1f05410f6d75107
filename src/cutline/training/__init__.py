"""Training of captioners: recipes, the trainer, the shared loop and the tuner."""
