"""One module per method. `run_search(task, deadline)` returns holdout predictions by size cap."""
