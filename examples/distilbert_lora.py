"""DistilBERT learns to triage notes through a LoRA adapter, which is all that travels or is saved.

The notes are made up. Needs transformers, peft and datasets.
Run: python examples/distilbert_lora.py
"""

import random

from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import fedsim

PRETRAINED = "distilbert/distilbert-base-uncased"
SIGNS = (["a mild cough", "a small rash", "a sore toe"], ["chest pain", "heavy bleeding", "a fit"])


def notes(site, count, tokenizer):
    """Each note keeps its own length: nothing is padded."""
    source = random.Random(site)
    labels = [source.randrange(2) for _ in range(count)]
    texts = [
        f"patient has {source.choice(SIGNS[urgent])}" + " since last night" * source.randrange(2)
        for urgent in labels
    ]
    table = Dataset.from_dict({"text": texts, "labels": labels})
    return table.map(lambda note: tokenizer(note["text"], truncation=True))


def base(pretrained=PRETRAINED):
    return AutoModelForSequenceClassification.from_pretrained(pretrained, num_labels=2)


def study(pretrained=PRETRAINED, count=400):
    """The arguments of `fedsim.run`. With no loss given, the model's own is used."""

    def adapted():
        lora = LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["q_lin", "v_lin"])
        return get_peft_model(base(pretrained), lora)

    tokenizer = AutoTokenizer.from_pretrained(pretrained)
    data = {site: notes(site, count, tokenizer) for site in ("north", "south", "east")}
    return {"data": data, "model": adapted}


if __name__ == "__main__":
    result = fedsim.run(**study(), epsilon=3, progress=True)
    print(result.metrics, result.folder)
    tuned = PeftModel.from_pretrained(base(), result.folder / "model")
