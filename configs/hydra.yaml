# For Hydra: put it in your callbacks group, and pass it to hydra.utils.instantiate.
_target_: lightning_debugkit.DebugKit
nonfinite:
  action: skip
ignore: [head-too-wide]
