from isoserve import PoolingParams

__all__ = ["PoolingParams"]
