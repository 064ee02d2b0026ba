"""OpenAI's completions, chat and models, with the tokenizer routes that vLLM's clients expect."""
