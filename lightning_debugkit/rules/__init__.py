"""Pure diagnoses: each code with its check, message, fix and explanation. Nothing here imports Lightning."""
