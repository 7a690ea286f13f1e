"""Indexes, searches, reranks and answers with LangChain, against the server in this folder's README."""

import os

import cohere
from langchain_cohere import CohereRerank
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

URL = os.environ.get("ISOSERVE_URL", "http://127.0.0.1:8000")
KEY = os.environ.get("VLLM_API_KEY", "none")
NOTES = [
    "The ferry to the island leaves from the north pier.",
    "The bakery on the square closes at noon on Sundays.",
    "Ferry tickets cost four euros.",
    "The library lends bicycles in summer.",
]
QUESTION = "Where does the ferry leave from?"

# By default LangChain sends the ids of OpenAI's tokenizer, which mean other words to any other model.
embeddings = OpenAIEmbeddings(
    model="embedder", base_url=f"{URL}/v1", api_key=KEY, check_embedding_ctx_length=False
)
found = InMemoryVectorStore.from_texts(NOTES, embeddings).similarity_search(QUESTION, k=3)
reranker = CohereRerank(model="reranker", client=cohere.ClientV2(KEY, base_url=URL), top_n=1)
[best] = reranker.compress_documents(found, QUESTION)
print("Best note:", best.page_content)

chat = ChatOpenAI(model="chat", base_url=f"{URL}/v1", api_key=KEY, temperature=0, max_tokens=40)
print("Answer:", chat.invoke(f"{best.page_content}\n\n{QUESTION}").content)
