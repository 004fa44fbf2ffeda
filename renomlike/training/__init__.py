"""What a run needs around the model: capture, data, the training loop and checkpoints."""
