"""Human evaluation and correction of captions: the `review` command."""
