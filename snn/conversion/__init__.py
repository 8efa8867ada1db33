"""From one kind of network to another: ReLUs to spikes, and integer spikes to binary ones."""
