"""Programs with Python between their launches."""
