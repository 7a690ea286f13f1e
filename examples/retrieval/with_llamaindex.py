"""Indexes, searches, reranks and answers with LlamaIndex, against the server in this folder's README."""

import os

from llama_index.core import Document, VectorStoreIndex
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.llms.openai_like import OpenAILike
from llama_index.postprocessor.cohere_rerank import CohereRerank

URL = os.environ.get("ISOSERVE_URL", "http://127.0.0.1:8000")
KEY = os.environ.get("VLLM_API_KEY", "none")
NOTES = [
    "The night train to the coast leaves from platform nine.",
    "The museum is free on the first Monday of the month.",
    "The night train has a dining car.",
    "The swimming pool is closed for repairs.",
]

embedder = OpenAILikeEmbedding(model_name="embedder", api_base=f"{URL}/v1", api_key=KEY)
index = VectorStoreIndex.from_documents([Document(text=note) for note in NOTES], embed_model=embedder)
engine = index.as_query_engine(
    llm=OpenAILike(
        model="chat", api_base=f"{URL}/v1", api_key=KEY, is_chat_model=True, temperature=0, max_tokens=40
    ),
    similarity_top_k=3,
    node_postprocessors=[CohereRerank(model="reranker", base_url=URL, api_key=KEY, top_n=1)],
)
answer = engine.query("Which platform does the night train leave from?")
print("Best note:", answer.source_nodes[0].text)
print("Answer:", answer)
