"""One thin Lightning callback a file."""
