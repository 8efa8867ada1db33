"""Which samples a run trains, validates and tests on, and the record of those that it has learnt from."""
