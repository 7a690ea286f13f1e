from isoserve import LoRARequest

__all__ = ["LoRARequest"]
