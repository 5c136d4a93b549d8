"""Every use of a private Lightning or torch name."""
