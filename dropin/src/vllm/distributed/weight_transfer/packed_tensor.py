from vllm._missing import FOLDER_ADVICE, missing

packed_nccl_broadcast_producer = missing(f"{__name__}.packed_nccl_broadcast_producer", FOLDER_ADVICE)
