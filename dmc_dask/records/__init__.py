"""Schemas, blocks and sources of records."""
