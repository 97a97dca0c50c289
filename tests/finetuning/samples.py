"""Tasks that a model of a few thousand weights learns in a few steps."""

import random

WORDS = {"low": range(10, 16), "high": range(60, 66)}


def texts(count, seed=0, noise=0.0):
    """Each class has words of its own. `noise` is the share of labels that are drawn at random."""
    rng = random.Random(seed)
    for label in rng.choices([*WORDS], k=count):
        text = " ".join(f"w{n}" for n in rng.choices(WORDS[label], k=rng.randint(3, 12)))
        yield text, rng.choice([*WORDS]) if rng.random() < noise else label


def sentences(count, seed=0, most=4):
    """`w20-w21` is a word of three pieces, and only its first tells its tag."""
    rng = random.Random(seed)
    phrases = [[("w10", "O")], [("w11-w20", "O")], [("w20-w21", "B-A")], [("w30", "B-B"), ("w31", "I-B")]]
    return [[word for phrase in rng.choices(phrases, k=rng.randint(1, most)) for word in phrase] for _ in range(count)]


def as_csv(rows):
    return "text,label\n" + "".join(f"{text},{label}\n" for text, label in rows)


def as_conll(tagged):
    return "\n".join("".join(f"{word}\t{tag}\n" for word, tag in sentence) for sentence in tagged)


def label_studio(text, answers):
    result = [{"from_name": "answer", "to_name": "text", "value": answer} for answer in answers]
    return {"id": 7, "annotations": [{"id": 1, "result": result, "was_cancelled": False}], "data": {"text": text}}


TEST_TEXTS, TEST_SENTENCES = [*texts(40, seed=1, noise=0.4)], sentences(20, seed=1)
TEST_SENTENCES[0] += [("w10", "B-A")]  # which no model gets right
QUICK = ("--lr=1e-2", "--epochs=5", "--seeds=1")
