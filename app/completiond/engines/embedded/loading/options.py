"""The embedded engine's arguments, and the config of the model that they name."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field
from transformers import AutoConfig, PreTrainedConfig


class Options(BaseModel):
    """The engine's arguments. Those that vLLM also has go by its names."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    model: str
    dtype: str = "auto"
    max_model_len: int | None = None
    revision: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    trust_remote_code: bool = False
    device: str | None = None
    kv_cache_mib: float = Field(2048, gt=0)
    max_num_seqs: int = Field(64, ge=1)
    max_num_batched_tokens: int = Field(512, ge=2)
    draft_tokens: int = Field(8, ge=0)


def load_config(options: Options, folder: Path | None = None) -> PreTrainedConfig:
    config: PreTrainedConfig = AutoConfig.from_pretrained(
        folder or options.model,
        revision=options.revision,
        trust_remote_code=options.trust_remote_code,
    )
    return config
