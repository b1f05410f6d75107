"""The checks that a trained model runs on its own captions."""
