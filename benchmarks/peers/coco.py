"""The dense protocol with pycocoevalcap, which needs Java."""

import re
import subprocess
from pathlib import Path
from statistics import fmean

from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer import ptbtokenizer

from ignite_tasks.captioning.metrics import METRICS, THRESHOLDS, UNMATCHABLE


def tokenize_with_java(sentences: list[str]) -> dict[str, str]:
    """Tokenize all sentences with one start of the Stanford tokenizer."""
    jar = Path(ptbtokenizer.__file__).with_name(ptbtokenizer.STANFORD_CORENLP_3_4_1_JAR)
    command = ["java", "-cp", jar, "edu.stanford.nlp.process.PTBTokenizer"]
    text = re.sub(r"[^\x00-\x7f]", " ", "\n".join(sentences))
    lines = subprocess.run(
        [*command, "-preserveLines", "-lowerCase"], input=text, text=True, capture_output=True
    ).stdout.split("\n")
    return {
        sentence: " ".join(word for word in line.split() if word not in ptbtokenizer.PUNCTUATIONS)
        for sentence, line in zip(sentences, lines)
    }


def compute_tiou(a, b) -> float:
    shared = max(0, min(a.end, b.end) - max(a.start, b.start))
    return shared / (a.end - a.start + b.end - b.start - shared + 1e-8)


def start_meteor() -> Meteor:
    meteor = Meteor()
    meteor.compute_score({0: ["ready"]}, {0: ["ready"]})
    return meteor


def score_dense_with_coco(predictions, references, meteor) -> dict[str, float]:
    text = tokenize_with_java([e.sentence for events in references.values() for e in events])
    rows = []
    for threshold in THRESHOLDS:
        for video, events in references.items():
            truths, captions = {}, {}
            for event in predictions[video]:
                overlapping = [
                    text[reference.sentence]
                    for reference in events
                    if compute_tiou(event, reference) >= threshold
                ]
                for truth in overlapping or [UNMATCHABLE]:
                    truths[len(truths)], captions[len(captions)] = [truth], [text[event.sentence]]
            bleu = Bleu(4).compute_score(truths, captions, verbose=0)[0][3]
            other_scores = (
                scorer.compute_score(truths, captions)[0] for scorer in (meteor, Rouge(), Cider())
            )
            rows.append([bleu, *other_scores])
    return dict(zip(METRICS, map(fmean, zip(*rows))))
