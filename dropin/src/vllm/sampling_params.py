from isoserve import GuidedDecodingParams, RepetitionDetectionParams, SamplingParams, StructuredOutputsParams

__all__ = ["GuidedDecodingParams", "RepetitionDetectionParams", "SamplingParams", "StructuredOutputsParams"]
