"""Small local tasks for lm-evaluation-harness. The questions are made up from templates."""

import json
import os
import random

OFFLINE = os.environ | {"HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_PEOPLE = ["the baker", "a sailor", "the nurse", "an old teacher", "the judge", "a young farmer"]
_THINGS = ["lantern", "wooden spoon", "map", "silver ring", "letter", "basket of apples"]
_PLACES = ["kitchen", "garden shed", "attic", "harbour office", "cellar", "library"]


def write_task(folder, name, documents, **config):
    """JSON is valid YAML."""
    data = folder / f"{name}.jsonl"
    data.write_text("".join(json.dumps(document) + "\n" for document in documents))
    source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    config = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": source,
        "test_split": "test",
    } | config
    (folder / f"{name}.yaml").write_text(json.dumps(config))
    return name


def _question(draws):
    person, things, places = (
        draws.choice(_PEOPLE),
        draws.sample(_THINGS, 3),
        draws.sample(_PLACES, 4),
    )
    asked = draws.randrange(3)
    story = (
        f"Early in the morning, {person} left the {things[0]} in the {places[0]}. At noon the "
        f"{things[1]} was carried to the {places[1]}, and by the evening someone had put the "
        f"{things[2]} in the {places[2]}. Nobody went into the {places[3]} that day."
    )
    choices = sorted(places)
    text = f"{story}\nQuestion: Where is the {things[asked]}?\nAnswer: In the"
    return {"text": text, "choices": choices, "label": choices.index(places[asked])}


def write_choice_task(folder, questions, shots=5):
    """As in MMLU, every question follows the same examples."""
    draws = random.Random(0)
    examples = [_question(draws) for _ in range(shots)]
    return write_task(
        folder,
        "local_choice",
        [_question(draws) for _ in range(questions)],
        output_type="multiple_choice",
        doc_to_text="text",
        doc_to_choice="choices",
        doc_to_target="label",
        num_fewshot=shots,
        fewshot_config={"sampler": "first_n", "samples": examples},
        metric_list=[{"metric": "acc"}],
    )


def write_all_tasks(folder):
    pairs = [
        ("Tea 🍵 is drunk in", "東京 every day 🍵"),
        ("1, 2, 3, 4,", " 5, 6"),
        ("東京は日本の", "首都"),
    ]
    documents = [{"text": text, "target": target} for text, target in pairs]
    plain = {"doc_to_text": "text", "doc_to_target": "target"}
    draws = random.Random(1)
    long_texts = [{"text": " 🍵 ".join(_question(draws)["text"] for _ in range(n))} for n in (1, 6)]
    stops = ["Question:", "</s>", "###", "User:", "\n\n", ", 9"]
    return [
        write_choice_task(folder, questions=3, shots=1),
        write_task(folder, "local_likelihood", documents, output_type="loglikelihood", **plain),
        write_task(
            folder,
            "local_rolling",
            long_texts,
            output_type="loglikelihood_rolling",
            doc_to_text="",
            doc_to_target="text",
        ),
        write_task(
            folder,
            "local_generation",
            [documents[1], {"text": "The capital of France is", "target": "Paris"}],
            output_type="generate_until",
            generation_kwargs={
                "until": stops,
                "max_gen_toks": 20,
                "do_sample": False,
                "temperature": 0,
            },
            **plain,
        ),
    ]
