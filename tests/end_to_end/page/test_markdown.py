"""The page's Markdown, against markdown-it-py."""

import random
import re

import pytest
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from tests.support.browser import page_of

ORACLE = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
ORACLE.validateLink = lambda url: bool(re.match(r"https?://|mailto:", url))
ORACLE.normalizeLink = ORACLE.normalizeLinkText = lambda url: url
# Writes what the page builds as `outline` does.
OUTLINES = """async (texts) => {
    const { markdown } = await import("./page/markdown.js");
    const all = (nodes) => [...nodes].map(outline).join("");
    function outline(node) {
        if (node instanceof Text) return node.data;
        const textOf = (part) => node.querySelector(part).textContent;
        if (node.localName === "figure") return `«code ${textOf("span")}|${textOf("code")}»`;
        const tag = node.className.startsWith("level-") ? `h${node.className.at(-1)}` : node.localName;
        const link = `${node.getAttribute("href")} ${node.title}`;
        const facts = { a: link, ol: node.start, th: node.className, td: node.className };
        return `«${tag} ${facts[tag] ?? ""}|${all(node.childNodes)}»`;
    }
    return texts.map((text) => all(markdown(text)));
}"""
EXAMPLES = [
    "- a\n\t- b\n\t\t- c\n- d",
    "1. a\n\t1. b\n\t2. c\n2. d\n\n   more\n\n10) e",
    "*\ta\n\n\tb\n\n\t\tcode",
    "[a](https://x.org/A_(b)) [c](https://x.org \"A title\") [d](<https://x.org/a b> 'it\\'s') (see [e](https://x.org))",
    "[a *b* [c]](https://x.org?a=1&amp;b=2) [`]`](mailto:a@b.c) <https://x.org/a> <me@x.org>",
    "[one][1], [Two][] and [two]\n\n[1]: https://x.org 'T'\n[TWO]: <https://y.org>",
    "*a **b** c* **a *b* c** ***a** b* ***a* b** _a __b__ c_ *a *b* c* ****a****",
    "snake_case_name 2 * 3 * 4 a*b*c __init__ **bold:** text **a**b ~~gone~~ ~kept~",
    "text\n\n    code\n\n      more\n\ntext\n    not code",
    "| a | b | c | d |\n|:--|:-:|--:|---|\n| 1 | `x\\|y` | **3** |\n| 1 | 2 | 3 | 4 | 5 |\n\nafter",
    "intro\na | b\n--- | ---:\n1 | 2",
    "# a\n## b ##\n### c\n#### d\n##### e\n###### f\n####### g\n#hash\n\nA\n===\nB\n---",
    "> a\nlazy\n> > b\n>\n> - c\n\n***\n- - -",
    "````md\n```py\nx\n```\n````\n~~~\n\ta\n~~~\n- ```js\n  open",
    "`` a`b `` `a\nb` `unclosed \\*not\\* &lt;&copy;&#35;&#x41; &nosuch; a  \nb\\\nc",
    "It was in\n1987. Then\n1. this\n\n-\n- a",
    "<b>raw</b> <script>x</script> [bad](javascript:alert(1)) [bad](data:text/html,a) <javascript:a>",
]
LINE_STARTS = ["", "", "", "- ", "* ", "1. ", "2) ", "> ", "  ", "   ", "    ", "\t", "# ", "## "]
LINES = ["a", "b c", "", "", "```", "~~~", "---", "===", "***", "*d*"]
INLINE = ["a", "b", " ", " ", "*", "**", "***", "_", "__", "`", ".", "(", ")", "[", "](mailto:x)", "\\"]


def outline(node):
    inside = "".join(map(outline, node.children))
    match node.type:
        case "root" | "inline" | "thead" | "tbody":
            return inside
        case "text":
            return node.content
        case "softbreak" | "hardbreak":
            return "\n"
        case "code_inline":
            return f"«code |{node.content}»"
        case "fence" | "code_block":
            code = node.content.removesuffix("\n")
            return f"«code {''.join(node.info.split()[:1])}|{code}»"
        case "link":
            return f"«a {node.attrs['href']} {node.attrs.get('title', '')}|{inside or node.attrs['href']}»"
        case "ordered_list":
            return f"«ol {node.attrs.get('start', 1)}|{inside}»"
    alignment = node.attrs.get("style", "").removeprefix("text-align:")
    return f"«{'del' if node.tag == 's' else node.tag} {alignment}|{inside}»"


@pytest.fixture(scope="module")
def page(browser, client):
    with page_of(browser, client) as page:
        yield page


def check(page, texts):
    for text, built in zip(texts, page.evaluate(OUTLINES, texts), strict=True):
        assert built == outline(SyntaxTreeNode(ORACLE.parse(text))), repr(text)


def test_what_models_write(page):
    check(page, EXAMPLES)


def test_random_blocks(page):
    dice = random.Random(0)

    def line():
        return "".join(dice.choices(LINE_STARTS, k=dice.randrange(3))) + dice.choice(LINES)

    texts = ["".join(f"{line()}\n" for _ in range(5)) for _ in range(3000)]
    # The oracle takes these marks for blocks even when they are indented too far. CommonMark does not.
    check(page, [text for text in texts if not re.search(r"(?m)^(    | *\t)\s*(>|#|\*\*\*)", text)])


def test_random_inline_marks(page):
    dice = random.Random(0)
    texts = ["x " + "".join(dice.choices(INLINE, k=12)) for _ in range(3000)]
    # The oracle takes the end of a link's text for a space. To CommonMark, the bracket is punctuation.
    check(page, [text for text in texts if not re.search(r"[*_]]", text)])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("See https://x.org/a_b_c.", "See «a https://x.org/a_b_c |https://x.org/a_b_c»."),
        ("(https://x.org/A_(b))", "(«a https://x.org/A_(b) |https://x.org/A_(b)»)"),
        (
            "**www.x.org**, me@x.org",
            "«strong |«a https://www.x.org |www.x.org»», «a mailto:me@x.org |me@x.org»",
        ),
        (
            "[https://a.org](https://b.org) `https://c.org`",
            "«a https://b.org |https://a.org» «code |https://c.org»",
        ),
        ("![a cat](https://x.org/cat.png) https://", "«a https://x.org/cat.png |a cat» https://"),
    ],
)
def test_bare_addresses_and_images_are_links(page, text, expected):
    assert page.evaluate(OUTLINES, [text]) == [f"«p |{expected}»"]


@pytest.mark.parametrize(
    "unit", ["*a ", "[", "[a](", "> ", "- ", "`a``", "**a *b ", " ", "\t", "a@", "[a](https://x.org) "]
)
def test_a_reply_that_repeats_one_mark_is_still_shown(page, unit):
    [built] = page.evaluate(OUTLINES, [unit * 5000 + "end" + "a* " * 5000])
    assert "end" in built
