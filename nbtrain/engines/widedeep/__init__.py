"""%widedeep: click models on unbounded ids, with a sparse table sharded over MPI ranks."""
