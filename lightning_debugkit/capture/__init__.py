"""What is observed and kept while the run is healthy."""
