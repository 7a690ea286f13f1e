from isoserve.python_api.metrics import Counter, Gauge, Histogram, Metric
from vllm._missing import missing

# Scripts test each metric for this type, which none of ours has.
Vector = missing(f"{__name__}.Vector")

__all__ = ["Counter", "Gauge", "Histogram", "Metric", "Vector"]
