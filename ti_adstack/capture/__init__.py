"""From a trace of Taichi's front end to IR. `host.recorder` makes the trace."""
