"""LoRA adapters on the GPU's runner. The LoRA products themselves are vLLM's code for CPUs."""

from tests.support.adapters import PATTERNED, check, check_together, load, loaded, save_adapter


def test_adapters_and_the_base_together_and_then_reloaded(
    runner, model, right, adapter_dir, tokens
):
    references = {
        None: right,
        "plain": save_adapter(model, adapter_dir / "plain", 1),
        "patterned": save_adapter(model, adapter_dir / "patterned", 2, **PATTERNED),
    }
    ids = tokens(36)
    with loaded(runner, plain="plain", patterned="patterned"):
        check_together(runner, references, ids, max_tokens=2)
        retrained = save_adapter(model, adapter_dir / "plain", 3)
        load(runner, "plain", "plain", load_inplace=True)
        check(runner, "plain", retrained, ids, max_tokens=1)
