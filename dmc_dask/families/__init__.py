"""The mathematics of each kind of component."""
