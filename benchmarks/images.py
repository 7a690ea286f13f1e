"""Times the first token of a question about a new image, and of a second question about the same image.

images.py URL                    a running server
images.py --transformers MODEL   transformers in this process, in float32
"""

import argparse
import base64
import io
import json
import random
import statistics
import time
import urllib.request
from collections.abc import Callable

from PIL import Image

# It takes an image and a question, and returns the number of the prompt's tokens.
Ask = Callable[[Image.Image, str], int]


def server(url: str) -> Ask:
    def ask(image: Image.Image, question: str) -> int:
        image.save(file := io.BytesIO(), "JPEG")
        data = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": data}}, {"type": "text", "text": question}]
        body = json.dumps({"messages": [{"role": "user", "content": content}], "max_tokens": 1}).encode()
        request = urllib.request.Request(
            f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request) as reply:
            return int(json.load(reply)["usage"]["prompt_tokens"])

    return ask


def in_transformers(name: str) -> Ask:
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(name, backend="pil")
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)

    def ask(image: Image.Image, question: str) -> int:
        messages = [
            {
                "role": "user",
                "content": [{"type": "image", "image": image}, {"type": "text", "text": question}],
            }
        ]
        inputs = processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        model.generate(**inputs, max_new_tokens=1)
        return len(inputs["input_ids"][0])

    return ask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", help="a server's URL, or with --transformers a model")
    parser.add_argument("--transformers", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    ask = (in_transformers if options.transformers else server)(options.target)
    # transformers keeps nothing between two calls, so its second question would only repeat the first.
    questions = ["What is in this picture?", "Which colour is the commonest?"][
        : 1 if options.transformers else 2
    ]
    seconds: dict[str, list[float]] = {question: [] for question in questions}
    for _ in range(options.rounds):
        image = Image.frombytes("RGB", (40, 30), random.randbytes(3600)).resize((640, 480))
        for question in questions:
            start, num_tokens = time.perf_counter(), ask(image, question)
            seconds[question].append(time.perf_counter() - start)
    for name, own in zip(("A new image", "The same image"), seconds.values(), strict=False):
        print(f"{name}: {statistics.median(own):.2f} s, with about {num_tokens} tokens.")


if __name__ == "__main__":
    main()
