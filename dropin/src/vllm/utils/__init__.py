from vllm.utils.network_utils import get_open_port

__all__ = ["get_open_port"]
