"""Quality filters for documents that are mostly not language. The limits are lax, as dropping real text is worse."""

import re
import zlib

import numpy as np

from mlm_pretrain.text.tokenizer import Tokenizer
from producer.cleaning.overlap import PHRASE
from producer.cleaning.words import DIGIT, GARBLED, HEX_LETTER, Array, BloomFilter, CharacterTable, Words

REPETITION, BOILERPLATE, ENCODED, UNKNOWN = "repetition", "boilerplate", "encoded_bytes", "unknown_tokens"

_STOCK = """
    home, about, about us, contact, contact us, log in, login, log out, logout, sign in, sign up, register, my account,
    search, menu, main menu, site map, sitemap, faq, help, careers, advertise, advertisement, blog, news, rss, cart,
    privacy, privacy policy, terms, terms of use, terms of service, terms and conditions, disclaimer, copyright,
    all rights reserved, powered by, cookie policy, cookie settings, we use cookies, uses cookies, accept all, cookies,
    skip to content, skip to main content, back to top, read more, learn more, click here, previous, next, subscribe,
    newsletter, follow us, share, share this, share on, facebook, twitter, instagram, linkedin, youtube, pinterest,
    leave a comment, related posts, page not found, access denied, enable javascript, javascript is disabled,
    首页, 主页, 登录, 注册, 退出, 搜索, 关于我们, 联系我们, 联系方式, 加入我们, 网站地图, 网站导航, 友情链接, 帮助中心,
    广告服务, 商务合作, 招聘信息, 意见反馈, 隐私政策, 服务条款, 用户协议, 免责声明, 法律声明, 版权声明, 版权所有,
    不得转载, 未经授权, icp备, 公网安备, 设为首页, 加入收藏, 返回首页, 返回顶部, 当前位置, 上一页, 下一页, 上一篇,
    下一篇, 分享到, 微信, 微博, 扫一扫, 关注我们, 点击查看, 查看更多, 阅读全文, 相关阅读, 热门推荐,
    发表评论, 新闻中心, 产品中心, 页面不存在
"""


class JunkFilter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._unknown = CharacterTable(lambda character: 1 + (self._share_unknown(character) > 0))
        phrases = sorted(map(str.strip, _STOCK.split(",")), key=len, reverse=True)
        self._stock = re.compile("|".join(rf"\b{one}\b" if one.isascii() else one for one in phrases))
        self._stock_words = BloomFilter(16)
        self._stock_words.add((words := Words(phrases)).hashes(*words.runs(1)))

    def reasons(self, words: Words) -> dict[int, str]:
        """Why each junk text is junk, by its index. Where several reasons hold, the last one in this list is given."""
        found = {
            UNKNOWN: self._mostly_unknown(words),
            BOILERPLATE: self._mostly_stock_phrases(words),
            REPETITION: [*_repeated_phrases(words), *_repeated_characters(words)],
            ENCODED: _encoded(words),
        }
        return {index: reason for reason, indices in found.items() for index in indices}

    def _mostly_unknown(self, words: Words) -> list[int]:
        """Only a text with many characters that the vocabulary lacks is worth tokenizing to see."""
        lacking = np.flatnonzero(self._unknown(words.codes) > 1)
        suspects = np.diff(lacking.searchsorted(words.character_edges)) > 0.2 * words.visible
        return [index for index in _where(suspects) if self._share_unknown(words.texts[index]) > 0.5]

    def _share_unknown(self, text: str) -> float:
        ids = self._tokenizer.plain.encode(text, add_special_tokens=False).ids
        return sum(one == self._tokenizer.unk_id for one in ids) / max(1, len(ids))

    def _mostly_stock_phrases(self, words: Words) -> list[int]:
        """Menus, footers and error pages."""
        stock = words.per_text(self._stock_words.candidates(words.hashes(*words.runs(1))))
        found = []
        for index in _where(stock > 0.5 * words.counts):
            phrases = self._stock.findall(text := words.texts[index].lower())
            if len(set(phrases)) >= 4 and _letters("".join(phrases)) > 0.6 * _letters(text):
                found.append(index)
        return found


def made_of_common_lines(words: Words, counted: Array) -> list[int]:
    """Pages with nothing of their own, since many other texts have their lines. Copies must not be `counted`."""
    first, end = words.lines()
    eligible = counted & (words.per_text(first) >= 3) & ~words.is_structured
    first, end = (edge[eligible[words.text_of[first]]] for edge in (first, end))
    _, line = np.unique(words.hashes(first, end), return_inverse=True)
    texts_with = np.bincount(np.unique(line * len(counted) + words.text_of[first]) // len(counted))
    common = words.per_text(first, (end - first) * (texts_with[line] >= 10))
    return _where(common > 0.9 * words.counts)


def _repeated_phrases(words: Words) -> list[int]:
    first, end = words.runs(PHRASE)
    phrases = np.sort(words.text_of[first] << 40 | words.hashes(first, end) >> 23)
    again = np.bincount(phrases[1:][phrases[1:] == phrases[:-1]] >> 40, minlength=len(words.texts))
    limit = np.where(words.is_structured, 0.9, 0.6) * (words.counts - PHRASE + 1)
    return _where((words.counts >= 2 * PHRASE) & (again > limit))


def _repeated_characters(words: Words) -> list[int]:
    suspects = _where((words.visible >= 400) & (words.visible > 50 * words.counts))
    return [index for index in suspects if len(zlib.compress(data := words.texts[index].encode())) < 0.05 * len(data)]


def _encoded(words: Words) -> list[int]:
    """Base64 and its kin, dumps in hexadecimal, and text that was decoded wrongly."""
    long = np.flatnonzero(words.lengths >= 16)
    digits, starts = np.flatnonzero(words.kinds == DIGIT), words.starts[long]
    inside = digits.searchsorted(starts + words.lengths[long]) - digits.searchsorted(starts)
    is_mixed = (inside > 0) & (inside < words.lengths[long])
    mixed = long[is_mixed]
    length = words.per_text(mixed, words.lengths[mixed])
    # Long names in code have a digit or so, and Thai, which has no spaces, is not ASCII.
    base64 = (length > 0.7 * words.visible) & (words.per_text(mixed, inside[is_mixed]) > 0.04 * length)
    for index in _where(base64):
        base64[index] = len(words.texts[index].encode("ascii", "ignore")) >= length[index]
    kinds, in_words = words.by_kind, words.by_kind[DIGIT:].sum(axis=0)
    hexadecimal = (kinds[DIGIT] + kinds[HEX_LETTER] > 0.97 * in_words) & (in_words >= 64)
    hexadecimal &= np.minimum(kinds[DIGIT], kinds[HEX_LETTER]) > 0.1 * in_words
    return _where((words.visible >= 64) & (base64 | hexadecimal | (kinds[GARBLED] > 0.25 * words.visible)))


def _letters(text: str) -> int:
    return sum(map(str.isalpha, text))


def _where(flags: Array) -> list[int]:
    return np.flatnonzero(flags).tolist()
