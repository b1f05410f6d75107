"""What a dataset's files come in, and what declares them: archives, dataset cards and the Hub."""
