"""The model, the one EM loop, starts, merging and divergences."""
