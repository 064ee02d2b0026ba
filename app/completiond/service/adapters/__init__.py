"""LoRA adapters: checked and copied in `copies`, named and kept while in use by `registry`."""
