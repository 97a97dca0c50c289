"""How many copies the producer's cleaning finds, and how much good text it drops by mistake.

A TEXT is real text of one kind: a .txt with a document on each line, a folder or a glob with one in each file, or
any other file that the producer reads. It exits 1 if a target is missed.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import threading
from pathlib import Path

from contest import ALL_OF_IT, run_python

from mlm_pretrain.config.produce import ReadingSettings
from mlm_pretrain.formats import documents
from mlm_pretrain.formats.problems import Report
from mlm_pretrain.formats.streams import Stream
from producer.sources.inputs import sources_of

TOKENIZERS = {"zh": "google-bert/bert-base-chinese", "en": "google/bert_uncased_L-2_H-128_A-2"}
SIGNATURES = {
    "en": ["\n\nSent from my iPhone", "\n-- \nJane Doe, editor of the Daily Example", " Posted by admin on {n} May"],
    "zh": ["\n来源：示例新闻网 责任编辑：王小明", "（本文转载自网络，如有侵权请联系删除）", " 发表于五月{n}日"],
}
COPIES = 600  # of each change
SHORTEST = 32  # bytes without spaces: cleaning drops no document that is shorter


def read(path):
    """Its documents, but for the long ones and for those that are another but for case and spacing."""
    (source,) = sources_of(ReadingSettings(inputs=(path,), document="line" if path.is_file() else "file"), [], False)
    texts = {}
    for file in source.files():
        with source.open(file) as opened:
            stream = Stream(opened, threading.Event())
            for section, _ in documents.read(stream, file.name, source.reading, documents.Cursor(), Report()):
                if not section.start and section.is_last:
                    texts.setdefault("".join(section.text.lower().split()), section.text)
    return list(texts.values())


def language_of(texts):
    sample = "".join(texts[:: len(texts) // 200 + 1])
    return "zh" if sum("一" <= character <= "鿿" for character in sample) > 0.2 * len(sample) else "en"


def save(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts), "utf-8")


def produce(corpus, spool, language, *flags):
    """The producer's summary."""
    settings = ["--spool", spool, "--tokenizer", TOKENIZERS[language], "--lowercase", "--max-ready=9999", "--json"]
    return run_python("-m", "producer", corpus, *settings, *ALL_OF_IT, *flags).steps[0]


def changes(language, rng):
    def respaced(text):
        if language == "zh":
            return "".join(character + rng.choice(["", "", "", " ", "\n"]) for character in text)
        return "".join(word + rng.choice([" ", "  ", "\t", "\n"]) for word in text.split())

    return {
        "case": lambda text: rng.choice([str.upper, str.lower, str.title])(text),
        "spacing": respaced,
        "signature": lambda text: text + rng.choice(SIGNATURES[language]).format(n=rng.randint(1, 31)),
    }


def quality(options, folder):
    """Every document that is dropped from the real text counts as a good one, though some are true near copies."""
    print("| Text | Documents | Dropped | Or cut, 5% held out | Too short | Case | Spacing | Signature | All |")
    print("|---" * 9 + "|")
    met = True
    for number, path in enumerate(options.texts):
        texts, rng, corpus = read(path), random.Random(0), folder / f"{number}"
        language, spool = language_of(texts), folder / f"{number}-spool"
        save(corpus / "real.jsonl", texts)
        dropped = sum(produce(corpus, spool, language, "--clean")["rejected"].values()) / len(texts)
        shipped = produce(corpus, folder / f"{number}-held", language, "--clean", "--held-out=0.05")
        shipped = sum(shipped["rejected"].values()) / len(texts)
        judged = [text for text in texts if len("".join(text.split()).encode()) >= SHORTEST]
        chosen, found = rng.sample(judged, min(len(judged), 3 * COPIES)), []
        for part, (name, change) in enumerate(changes(language, rng).items()):
            save(corpus / f"{name}.jsonl", copies := list(map(change, chosen[part::3])))
            rejected = produce(corpus, spool, language, "--clean")["rejected"]
            found.append((rejected.get("duplicate", 0) + rejected.get("near_duplicate", 0)) / len(copies))
        shares = [f"{share:.1%}" for share in (1 - len(judged) / len(texts), *found, statistics.mean(found))]
        print(f"| {path.name} | {len(texts):,} | {dropped:.2%} | {shipped:.2%} | {' | '.join(shares)} |", flush=True)
        met &= dropped < 0.01 and statistics.mean(found) >= 0.95
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", nargs="+", type=Path, metavar="TEXT")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not quality(options, Path(folder)):
            sys.exit("A target is missed.")


if __name__ == "__main__":
    main()
