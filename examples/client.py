"""Talks to a running server with the `openai` package: a stream, its replay from the seed, and JSON."""

import json
import os

from openai import OpenAI

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "unused"),
)
request = {
    "model": client.models.list().data[0].id,
    "messages": [{"role": "user", "content": "Name a planet."}],
    "max_tokens": 24,
}

choices = [chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)]
text = "".join(choice.delta.content or "" for choice in choices)
print(text)

# The server picked a seed, and reports it with the last chunk.
again = client.chat.completions.create(**request, seed=choices[-1].seed)
print("Same reply from its seed:", again.choices[0].message.content == text)

schema = {
    "type": "object",
    "properties": {"planet": {"enum": ["Venus", "Mars", "Saturn"]}},
    "required": ["planet"],
    "additionalProperties": False,
}
form = {"type": "json_schema", "json_schema": {"name": "planet", "schema": schema}}
reply = client.chat.completions.create(**request, response_format=form, temperature=0)
print(json.loads(reply.choices[0].message.content))
