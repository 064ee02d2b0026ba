"""Write the config and tokenizer that a GGUF file describes, as a folder for transformers."""

from pathlib import Path

from completiond.engines.embedded.gguf.config import read_config
from completiond.engines.embedded.gguf.file import GgufFile
from completiond.engines.embedded.gguf.tokenizer import FileTokenizer


def describe(file: GgufFile, folder: Path, *, uses_tokenizer: bool) -> Path:
    """Return the tokenizer's folder. Beside a config, transformers might rebuild it by family.

    Where the operator names another tokenizer, only the special tokens of this one matter.
    """
    config = read_config(file)
    tokenizer = FileTokenizer(file, config.vocab_size)
    config.bos_token_id, config.eos_token_id = tokenizer.bos, tokenizer.ends
    config.save_pretrained(folder)
    if uses_tokenizer:
        tokenizer.build().save_pretrained(folder / "tokenizer")
    return folder / "tokenizer"
