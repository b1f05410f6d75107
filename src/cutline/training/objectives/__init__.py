"""Training objectives: the losses, rewards and caption weights that the loop optimizes."""
