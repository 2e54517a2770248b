"""Panels. `view_model` turns a run into plain data, and the modules built from labextension/panels draw it."""
