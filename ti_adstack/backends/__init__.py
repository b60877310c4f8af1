"""IR to something that runs. `interface` is all that the runtime knows of either back end."""
