"""Model families: shared blocks, then one short file for each `model_type`."""
