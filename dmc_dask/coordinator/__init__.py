"""The coordinator's flows and findings. It reaches the sites only by requests."""
