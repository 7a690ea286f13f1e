"""Converts toy models with llama.cpp's own converter: `python convert_to_gguf.py LLAMA_CPP FOLDER...`.

Each folder gets a `model.gguf` in float32, or else an `error.txt`. The toys have no tokenizer.
"""

import runpy
import sys
import traceback
from pathlib import Path

source, *folders = sys.argv[1:]
sys.path[:0] = [source, f"{source}/gguf-py"]

import conversion  # noqa: E402

find_class = conversion.get_model_class


def without_tokenizer(*arguments, **options):
    kind = find_class(*arguments, **options)
    kind.set_vocab = lambda self: self.gguf_writer.add_tokenizer_model("none")
    return kind


conversion.get_model_class = without_tokenizer
for folder in folders:
    sys.argv = [f"{source}/convert_hf_to_gguf.py", folder, "--outtype=f32", f"--outfile={folder}/model.gguf"]
    sys.argv += Path(folder, "flags.txt").read_text().split()
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except (Exception, SystemExit):
        Path(folder, "error.txt").write_text(traceback.format_exc()[-1500:])
