"""Runs a model in this process, and shows that a reply is the same alone as in a batch."""

from isoserve import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
params = SamplingParams(max_tokens=16, temperature=0.8, seed=7, logprobs=0)
prompts = ["The sky is", "Two and two make", "Once upon a time"]

batch = llm.generate(prompts, params)
for result in batch:
    print(f"{result.prompt} {result.outputs[0].text!r}")

[alone] = llm.generate(prompts[0], params)
print("Same tokens and logprobs alone:", alone.outputs == batch[0].outputs)
