"""Seeded text in the words of one small vocabulary, and each format that the producer reads."""

import csv
import functools
import io
import json
import random

_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvzжш" for vowel in "aeiou"]
WORDS = sorted({"".join(random.Random(seed).choices(_SYLLABLES, k=6)) for seed in range(150)})
CHINESE = ["我们", "北京", "大学", "研究", "语言", "模型", "今天", "天气", "学生", "老师", "图书馆", "计算机", "历史"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *'.,"。', "##s", *WORDS, *sorted(set("".join(CHINESE)))]


def _sentence(rng, chinese):
    if chinese:
        return "".join(rng.choices(CHINESE, k=rng.randint(4, 14))) + "。"
    first, second, *rest = rng.choices(WORDS, k=rng.randint(4, 14))
    return f'{first.capitalize()}, "{second}s" {" ".join(rest)}.'


@functools.cache
def documents(size, seed=0, chinese=False):
    """That many bytes of documents. They have commas, quotes, line ends and wide characters, and a tenth are copies."""
    rng, made = random.Random(seed), []
    while size > 0:
        fresh = "\n".join(_sentence(rng, chinese) for _ in range(rng.randint(1, 5)))
        made.append(rng.choice(made) if made and rng.random() < 0.1 else fresh)
        size -= len(made[-1].encode())
    return made


def plain(texts):
    return "".join(f"{text}\n\n" for text in texts)


def jsonl(texts, field="text"):
    """With a bad line now and then."""
    rows = (json.dumps({"n": n, field: text}, ensure_ascii=False) + "\n" for n, text in enumerate(texts))
    return "".join(row + '{"broken\n' * (n % 500 == 7) for n, row in enumerate(rows))


def json_array(texts, **layout):
    return json.dumps([{"tags": [n, "]"], "text": text} for n, text in enumerate(texts)], ensure_ascii=False, **layout)


def table(texts, header=("n", "text"), bad_rows=True, **dialect):
    file = io.StringIO()
    rows = ([n, text, *["extra"] * (bad_rows and n % 500 == 70)] for n, text in enumerate(texts))
    csv.writer(file, **dialect).writerows([header, *rows] if header else rows)
    return file.getvalue()


def parquet(texts):
    import pyarrow.parquet

    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), file, row_group_size=700)
    return file.getvalue()


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path
