"""`inspect` and `embed`: image embeddings, their clusters, and decoder attention maps."""
