"""Signs that a run's numbers mislead. Each gives a warning, and changes nothing in the run."""
