"""Fine-tunes a Hugging Face text classifier on its own mapping batches and collator."""

import itertools

import torch
import transformers
from ignite.metrics import Accuracy
from torch.utils.data import DataLoader

from extensions import Evaluator

checkpoint = "distilbert/distilbert-base-uncased"
lr = 5e-5

tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
collator = transformers.DataCollatorWithPadding(tokenizer)


def encode_reviews(subjects):
    adjectives = {"awful": 0, "very dull": 0, "poor": 0, "great": 1, "very moving": 1, "fine": 1}
    return [
        {**tokenizer(f"the {subject} was {adjective}"), "label": adjectives[adjective]}
        for subject, adjective in itertools.product(subjects, adjectives)
    ]


train_set = encode_reviews(["film", "plot", "cast", "music", "ending"])
val_set = encode_reviews(["book", "acting"])

epoch = 3
dataset = (
    DataLoader(train_set, batch_size=8, shuffle=True, collate_fn=collator),
    DataLoader(val_set, batch_size=8, collate_fn=collator),
)
model = transformers.AutoModelForSequenceClassification.from_pretrained(checkpoint, num_labels=2)
optimizer = torch.optim.AdamW(model.parameters(), lr=lr)


def predict_labels(model, batch):
    return model(**batch).logits, batch["labels"]


extension = [Evaluator(metrics={"accuracy": Accuracy()}, output_fn=predict_labels)]
best = "val/accuracy", "max"
