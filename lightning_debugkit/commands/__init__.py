"""The subcommands of `debugkit` that need more than a few lines."""
