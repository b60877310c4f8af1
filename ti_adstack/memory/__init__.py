"""Memory as the runtime sees it: parts of the user's, copies of them, and room for buffers of our own."""
