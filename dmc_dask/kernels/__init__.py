"""Compilation, vectors, hashing and random draws."""
