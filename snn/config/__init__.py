"""From what a user asks for to a checked config, and from that to the parts of a run. Nothing here knows Hydra."""
