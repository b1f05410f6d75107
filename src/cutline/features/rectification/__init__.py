"""Finding a card, page or label in a photo, and correcting its perspective."""
