"""Devices that run models. Models see only the protocols in `base`."""
