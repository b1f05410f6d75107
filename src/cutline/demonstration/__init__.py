"""An end-to-end demonstration on a synthetic deck of cards."""
