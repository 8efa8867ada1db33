"""What a model is trained for: its targets, its loss, its metrics, and which epoch is best."""
