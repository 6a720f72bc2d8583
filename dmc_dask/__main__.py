from dmc_dask.cli import main

main()
