"""What an error in each layer costs the model, from one backward pass through its source."""
