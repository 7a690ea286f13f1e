from vllm._missing import FOLDER_ADVICE, missing

trainer_init = missing(f"{__name__}.trainer_init", FOLDER_ADVICE)
