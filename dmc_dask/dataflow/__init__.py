"""Sites and task graphs: the only code that knows Dask."""
