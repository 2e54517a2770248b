"""Panels. `view_model` turns a run into plain data, and the ES modules in static/ draw it."""
