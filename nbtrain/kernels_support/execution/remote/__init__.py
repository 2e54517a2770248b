"""--on HOST: the supervisor lives on another machine, and the run's folder here mirrors it.

`wire`, `agent`, `content_store` and `environment` run there before anything is installed, so they import only the
standard library.
"""
