"""Sample indices, timing, tuning and failures of DataLoaders."""
