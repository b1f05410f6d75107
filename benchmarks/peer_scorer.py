"""Score COCO results with every pycocoevalcap metric except SPICE. Prints one JSON object."""

import argparse
import json
from collections import defaultdict
from pathlib import Path


def tokenize_captions(rows):
    from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

    rows_by_image = defaultdict(list)
    for row in rows:
        rows_by_image[row["image_id"]].append(row)
    return PTBTokenizer().tokenize(rows_by_image)


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("predictions", type=Path, help="a COCO results file")
    parser.add_argument("references", type=Path, help="a COCO annotations file")
    return parser


def main(arguments):
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.meteor.meteor import Meteor
    from pycocoevalcap.rouge.rouge import Rouge

    meteor = Meteor()  # first, so that Java loads its tables while the other metrics run
    references = tokenize_captions(json.loads(arguments.references.read_bytes())["annotations"])
    hypotheses = tokenize_captions(json.loads(arguments.predictions.read_bytes()))
    bleu_scores = Bleu(4).compute_score(references, hypotheses)[0]
    scores = {f"bleu_{order}": value for order, value in enumerate(bleu_scores, 1)}
    for name, scorer in (("rouge_l", Rouge()), ("cider", Cider()), ("meteor", meteor)):
        scores[name] = scorer.compute_score(references, hypotheses)[0]
    print(json.dumps(scores))


if __name__ == "__main__":
    main(build_parser().parse_args())
