"""Labelings in, consensus out."""
