"""Running a network of integer spikes as one of binary spikes."""
