"""The policy, the gate and what it releases."""
