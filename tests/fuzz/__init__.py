"""Random Taichi programs, checked against an oracle that shares no code with the compiler."""
