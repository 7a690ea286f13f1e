from isoserve import CompletionOutput, RequestOutput

__all__ = ["CompletionOutput", "RequestOutput"]
