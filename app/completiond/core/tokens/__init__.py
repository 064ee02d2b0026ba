"""A tokenizer's ids and their bytes."""
