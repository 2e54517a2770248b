"""The run folder, its identity, its event log and the catalogue of runs."""
