"""Partition one data set, and compare with pooling it."""
