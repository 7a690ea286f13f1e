from vllm._missing import missing

RayPrometheusStatLogger = missing(f"{__name__}.RayPrometheusStatLogger")
