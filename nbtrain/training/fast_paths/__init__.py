"""Ways to make a step faster, each of which is checked against the plain one."""
