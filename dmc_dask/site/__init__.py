"""A site: its owner's settings, its ledger, and the one function that answers requests."""
