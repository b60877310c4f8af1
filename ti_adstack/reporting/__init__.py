"""What the gradient of each kernel takes and why, as text, JSON and HTML."""
