"""Runs one of TRL's trainers for a few steps, and prints its log as a last line of JSON.

Usage: train.py grpo|async-grpo|distill MODEL URL OUTPUT [FIELD=JSON ...]
"""

import json
import sys
from itertools import pairwise
from types import SimpleNamespace

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedModel,
    TrainerCallback,
)


def attention_on_a_cpu(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """What the GRPO trainer's FlashAttention kernel computes. That kernel needs a GPU."""
    parts = []
    for rows, columns in zip(
        *(pairwise(c.tolist()) for c in (cu_seqlens_q, cu_seqlens_k)), strict=True
    ):
        q, k, v = (
            t[slice(*s)].transpose(0, 1)
            for t, s in ((query, rows), (key, columns), (value, columns))
        )
        seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        attended = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, seen, scale=softmax_scale, enable_gqa=True
        )
        parts.append(attended.transpose(0, 1))
    return torch.cat(parts)


def sdpa_as_flash_attention():
    """The distillation trainer asks for that by name. SDPA's mask also keeps packed rows apart."""
    name = "flash_on_a_cpu"
    for interface in (AttentionInterface, AttentionMaskInterface):
        interface.register(name, interface()["sdpa"])
    PreTrainedModel.set_attn_implementation = lambda model, _: setattr(
        model.config, "_attn_implementation", name
    )
    return name


class EveryFifthStep(TrainerCallback):
    """The trainer fetches batches ahead, so only after idle steps are its samples on-policy."""

    def on_step_begin(self, args, state, control, optimizer, **_):
        for group in optimizer.param_groups:
            group["lr"] = 0 if state.global_step % 5 else args.learning_rate


def length_reward(completions, **_):
    return [float(len(completion[0]["content"])) for completion in completions]


def grpo_trainer(arguments, common):
    """It wants vLLM installed, though with a server and LoRA it uses nothing of it."""
    from trl.generation import vllm_client, vllm_generation
    from trl.trainer import grpo_trainer as grpo

    for module in (vllm_client, vllm_generation, grpo):
        module.is_vllm_available = lambda **_: True
    vllm_client._HAS_GENERATE_LOGPROBS = True
    for name in ("token_budget", "max_staleness", "max_concurrent_rollouts"):
        del arguments[name]
    own = {"use_vllm": True, "vllm_mode": "server", "num_generations": 4, "logging_steps": 1}
    config = grpo.GRPOConfig(**own, **arguments)
    return grpo.GRPOTrainer(reward_funcs=length_reward, args=config, **common)


def main(kind, model, url, output, *fields):
    torch.cuda.get_device_name = lambda _: "CPU"  # TRL asks, to look up a GPU's peak speed.
    arguments = {
        "output_dir": output,
        "vllm_server_base_url": url,
        "use_cpu": True,
        "bf16": False,
        "max_steps": 11,
        "max_completion_length": 8,
        "token_budget": 128,
        # At 0, TRL unloads an adapter before its worker has learnt the next one's name.
        "max_staleness": 1,
        "max_concurrent_rollouts": 8,
        "learning_rate": 0.02,
        "report_to": [],
        "save_strategy": "no",
    } | {name: json.loads(value) for name, value in (field.split("=", 1) for field in fields)}
    prompts = [{"prompt": [{"role": "user", "content": f"tea {n}"}]} for n in range(200)]
    common = {
        "model": model,
        "train_dataset": Dataset.from_list(prompts),
        "peft_config": LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"),
    }
    if kind == "grpo":
        trainer = grpo_trainer(arguments, common)
    elif kind == "async-grpo":
        from trl.trainer import async_grpo_trainer as grpo

        grpo._flash_attn = lambda _: SimpleNamespace(flash_attn_varlen_func=attention_on_a_cpu)
        config = grpo.AsyncGRPOConfig(num_generations=4, **arguments)
        trainer = grpo.AsyncGRPOTrainer(reward_funcs=length_reward, args=config, **common)
    else:
        from trl.experimental import async_distillation as distillation

        config = distillation.AsyncDistillationConfig(
            teacher_server_urls={"default": url},
            model_init_kwargs={"attn_implementation": sdpa_as_flash_attention()},
            **arguments,
        )
        trainer = distillation.AsyncDistillationTrainer(args=config, **common)
    trainer.add_callback(EveryFifthStep())
    trainer.train()
    print(json.dumps(trainer.state.log_history))


if __name__ == "__main__":
    main(*sys.argv[1:])
