"""Seeded text, and a small tokenizer of each kind."""

import functools
import random
import re

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from mlm_pretrain.text.tokenizer import Tokenizer
from mlm_pretrain.text.vocabulary import train_tokenizer

KINDS = ["wordpiece", "byte-level", "sentencepiece"]
CHINESE = re.split(" ", "我们 北京 大学 研究 语言 模型 今天 天气 学生 老师 图书馆 计算机 喜欢 学习 历史 文化 朋友 音乐")
TRADITIONAL = re.split(" ", "我們 臺北 大學 研究 語言 模型 今天 天氣 學生 老師 圖書館 電腦 喜歡 學習 歷史 文化")
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]


def english(rng, words=(5, 25)):
    count = rng.randint(*words)
    return " ".join("".join(rng.choices(_SYLLABLES, k=rng.randint(1, 3))) for _ in range(count)).capitalize() + "."


def chinese(rng, vocabulary=CHINESE):
    return "".join(rng.choices(vocabulary, k=rng.randint(4, 14))) + "。"


def documents(count, seed=0, sentence=english, sentences=(1, 5)):
    rng = random.Random(seed)
    joiner = " " if sentence(rng).isascii() else ""
    return [joiner.join(sentence(rng) for _ in range(rng.randint(*sentences))) for _ in range(count)]


@functools.cache
def toy_tokenizer(kind="wordpiece"):
    texts = [*documents(300), *documents(50, sentence=chinese), *TRADITIONAL, "".join(map(chr, range(33, 127)))]
    if kind == "wordpiece":
        return train_tokenizer(texts, 700)
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    options = {"vocab_size": 700, "special_tokens": special, "show_progress": False}
    if kind == "byte-level":
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    else:
        backend = tokenizers.Tokenizer(models.Unigram())
        backend.normalizer, backend.decoder = normalizers.NFKC(), decoders.Metaspace()
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **options)
    backend.train_from_iterator(texts, trainer)
    backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    return Tokenizer(backend)


def save(tokenizer, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in tokenizer.files().items():
        (folder / name).write_bytes(data)
    return folder
