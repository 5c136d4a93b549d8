"""Reruns of kept batches, in place or in a fresh interpreter."""
