from isoserve import Logprob

__all__ = ["Logprob"]
