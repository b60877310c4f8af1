"""From the arguments of a call to the commands of its forward and backward passes."""
