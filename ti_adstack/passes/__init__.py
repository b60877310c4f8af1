"""IR to IR. Nothing here knows of Taichi or of a particular launch's memory."""
