model: HuggingFaceTB/SmolLM2-135M-Instruct
served-model-name: chat
host: 127.0.0.1
with-model:
  - model: sentence-transformers/all-MiniLM-L6-v2
    served-model-name: embedder
  - model: cross-encoder/ms-marco-MiniLM-L6-v2
    served-model-name: reranker
