# For LightningCLI: python main.py fit --config configs/lightning_cli.yaml
trainer:
  callbacks:
    - class_path: lightning_debugkit.DebugKit
      init_args:
        nonfinite:
          action: skip
