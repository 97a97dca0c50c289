"""Of HTML, XML and CoNLL, only the text is trained."""

import gzip

import pytest

from tests.formats.reading import read_file, texts_in
from tests.producer.shards import tokens_in, tokens_of, write
from tests.text.samples import documents

PAGE = """<!DOCTYPE html>
<html><head><meta charset="utf-8"><title>Tea &amp; rice</title>
<style>p { color: red }</style><script>if (a < b) document.write("<p>No.</p>")</script></head>
<body><!-- No. --><![endif]-->
<h1 title="x > y">我<b>们</b></h1>
<p>It is un<i>done</i>,
   and 1 < 2.<br>Next&#x21;<img alt="No.">
<svg><title>No.</title></svg><noscript>No.</noscript>
<ul><li>One<li>Two</ul><table><tr><td>a</td><td>b</td></tr></table>
<pre>
if a:
    b</pre></body></html>
"""
SHOWN = "Tea & rice\n我们\nIt is undone, and 1 < 2.\nNext!\n  One\n  Two\na b\nif a:\n    b"
NEWS = (
    "<doc>\n<url>http://example.org/{0}</url>\n<docno>c0ffee-{0}</docno>\n"
    "<contenttitle>标题{0}</contenttitle>\n<content>我们喜欢学习历史和文化。</content>\n</doc>\n"
)
TREC = (
    '<DOC id="A{0}" type="story">\n<DOCNO> A{0} </DOCNO>\n<SOURCE>Wire</SOURCE>\n<HEADLINE>\nRain {0}\n</HEADLINE>\n'
    "<DATELINE>\nOSLO\n</DATELINE>\n<TEXT>\n<P>\nR&D &amp; more.\n</P>\n<P>\nIt fell.\n</P>\n</TEXT>\n</DOC>\n"
)


def wiki(texts):
    opening = '<doc id="{0}" url="https://example.org/wiki?curid={0}" title="A "b" > {0}">\n'
    return "".join(f"{opening.format(number)}{text}\n\n</doc>\n" for number, text in enumerate(texts))


@pytest.mark.parametrize("name", ["a.html", "a.txt", "no suffix"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_page_is_the_text_that_a_browser_shows(name, encoding):
    assert texts_in(name, PAGE.replace("\n", "\r\n").encode(encoding)) == [SHOWN]


def test_menus_footers_readings_and_hidden_text_are_left_out():
    page = (
        '<html><body><header>Site</header><nav><a href="/">Home</a></nav><ul><li><a href="a">Shop</a></ul>'
        '<div class="sidebar">Offers</div><article><h1>Tea</h1><p><ruby>茶<rp>(</rp><rt>chá</rt><rp>)</rp></ruby>好。'
        '<p>It <span style="display: none">PILLS</span>grows.<p hidden>No.<footer>Tags</footer></article>'
        "<div><footer>© Us</footer></div>"
    )
    assert texts_in("a.html", page) == ["Tea\n茶好。\nIt grows."]


def test_pages_one_after_another_are_a_document_each():
    assert read_file("crawl.gz", gzip.compress(PAGE.encode() * 200)).texts == [SHOWN] * 200


@pytest.mark.parametrize(
    ("text", "declared", "encoding"),
    [
        ("Un café – très fin.", "iso-8859-1", "cp1252"),
        ("日本語です。", "Shift_JIS", "cp932"),
        ("北京", "gb2312", "utf-8"),
    ],
)
def test_the_encoding_that_a_page_declares_settles_a_doubt(text, declared, encoding):
    page = f'<html><meta http-equiv="Content-Type" content="text/html; charset={declared}"><p>{text}'
    assert texts_in("a.html", page.encode(encoding)) == [text]


def test_what_is_not_markup_though_it_begins_so():
    for name, text in [
        ("notes.txt", "<html> is the root of a page. Put <p> in <body>, and <script> last.\nThat is all."),
        ("notes.txt", "<doc> is the tag that wikiextractor writes, and <url> is not."),
        ("chat.log", "<doc> hello\n<bob> hello yourself"),
        ("index.php", "<!DOCTYPE html>\n<html><?php echo $page->title; ?></html>"),
    ]:
        assert read_file(name, text).texts == [text]
    assert texts_in("index.php", "<!DOCTYPE html>\n<html><p>As it was served.</p></html>") == ["As it was served."]


@pytest.mark.parametrize("left_open", ["<svg>", "<noscript>", "<iframe src=a>", "<pre>"])
@pytest.mark.parametrize("between", ["</html>\n", "\n<!DOCTYPE html>"])
def test_what_a_page_leaves_open_does_not_reach_the_next(left_open, between):
    assert texts_in("a.html", f"<html><p>One.</p>{left_open}{between}<html>Two  too.</html>") == ["One.", "Two too."]


def test_markup_is_kept_in_markdown_and_by_format_text():
    assert texts_in("a.html", "<p>Ba.</p>", format="text") == ["<p>Ba.</p>"]
    assert texts_in("a.md", "<html>\n<p>Ba.</p>") == ["<html>\n<p>Ba.</p>"]


def test_wikiextractors_articles(tmp_path, produce):
    texts = [f"Ba {number}\n\n{text}" for number, text in enumerate(documents(3))]
    result = produce(write(tmp_path / "wiki_00", wiki(texts)), kind="byte-level")
    assert tokens_in(result.records, "byte-level") == tokens_of(texts, "byte-level")
    assert result.summary["documents"] == 3


def test_text_that_only_looks_like_a_tag_stays():
    texts = ["If x<y and y>z, then x<z.", "A List<String> has 1 < 2 & more.", "See ?a=1&copy=2 on <3 days."]
    assert texts_in("wiki_00", wiki(texts)) == texts


@pytest.mark.parametrize("frame", ["{}", '<?xml version="1.0"?>\n<docs>\n{}</docs>\n'])
@pytest.mark.parametrize("line_end", ["\n", ""])
def test_news_has_titles_and_bodies_but_no_addresses_or_numbers(frame, line_end):
    news = frame.format("".join(map(NEWS.format, range(3)))).replace("\n", line_end)
    assert texts_in("news.xml", news.encode("gbk")) == [f"标题{n}\n我们喜欢学习历史和文化。" for n in range(3)]
    trec = frame.format("".join(map(TREC.format, range(3)))).replace("\n", line_end)
    assert texts_in("a.sgml", trec) == [f"Rain {n}\nR&D & more.\nIt fell." for n in range(3)]


def test_documents_all_on_one_very_long_line():
    texts = documents(4000)
    assert read_file("a.xml", "".join(f'<doc id="1"><text>{text}</text></doc>' for text in texts)).texts == texts


def test_other_xml_is_read_by_its_flag():
    item = "<item><id>7</id><title>Ba</title><body><![CDATA[Da <term>ki</term>, mo.]]></body></item>\n"
    feed = f'<?xml version="1.0"?>\n<feed>\n{item * 2}</feed>'
    assert "--format xml" in read_file("a.xml", feed).said
    assert texts_in("a.xml", feed, format="xml") == ["Ba\nDa ki, mo."] * 2


@pytest.mark.parametrize(
    ("name", "whole"),
    [("wiki_00", wiki(["Ba.\nDa.", "Ki.\nMo."])), ("a.html", PAGE * 2), ("a.conll", "a O\nb O\n\n" * 2)],
)
def test_a_document_that_is_still_being_written_waits(name, whole):
    for size in range(len(whole) // 2 + 1, len(whole), 3):
        first = read_file(name, whole[:size], finished=False)
        assert first.texts + read_file(name, whole, *first.cursors[-1:]).texts == read_file(name, whole).texts


def conllu(*rows):
    return "".join(f"{number}\t{word}" + "\t_" * 7 + f"\t{more}\n" for number, word, more in rows) + "\n"


@pytest.mark.parametrize(
    ("contents", "texts"),
    [
        ("-DOCSTART- -X- O\n\nOslo NNP B-LOC\nhas VBZ O\n# SYM O\n\n1 CD O\n. . O", ["Oslo has #", "1 ."]),
        ("北\tB-LOC\n京\tI-LOC\n。\tO\n\n好\tO\n", ["北京。", "好"]),
        ("".join(f"bc/1 0 {n} {word} NN *\n" for n, word in enumerate("abcd")), ["a b c d"]),
        (
            "# text = Vamos al mar.\n"
            + conllu(
                *[(1, "Vamos", "_"), ("2-3", "al", "_"), (2, "a", "_"), (3, "el", "_"), ("3.1", "no", "_")],
                *[(4, "mar", "SpaceAfter=No"), (5, ".", "_")],
            ),
            ["Vamos al mar."],
        ),
    ],
)
def test_conll_gives_its_sentences(contents, texts):
    assert texts_in("a.conll", contents) == texts_in("a.txt", contents, format="conll") == texts
