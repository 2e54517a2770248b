"""The run folder, and the processes around it: supervisor, workers and model server."""
