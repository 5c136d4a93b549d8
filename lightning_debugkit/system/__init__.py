"""Facts about the machine and the installation."""
