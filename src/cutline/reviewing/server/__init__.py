"""The HTTP interface of the review page."""
