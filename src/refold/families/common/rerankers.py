"""How llama.cpp ranks with Qwen3."""

from refold.families.common.gguf import Question, Ranking

# The prompt that the released rerankers were trained on.
_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
QWEN3_RANKING = Ranking(softmax=True, question=Question("Qwen3-Reranker", ("yes", "no"), _TEMPLATE))
