"""What Python does between the launches of a Tape. `follower.py` is the way in."""
