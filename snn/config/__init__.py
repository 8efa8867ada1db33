"""The schema of a run's config, and building its parts. Nothing here knows Hydra."""
