"""Machine code in this process: compiling it, its threads, and running lists of commands with no Python between."""
