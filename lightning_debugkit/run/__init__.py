"""What the callbacks of one run share, and the work that their hooks delegate."""
