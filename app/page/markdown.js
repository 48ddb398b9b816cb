// Markdown, built as nodes. No string is ever parsed as HTML.
import { copyButton, element } from "./dom.js";
import { blocksOf } from "./markdown-blocks.js";
import { inlineOf, withoutDefinitions } from "./markdown-inline.js";

function inlineNodes(items, isInLink = false) {
  return items.flatMap((item) => {
    if (!item.tag) return item;
    const children = inlineNodes(item.children, isInLink || item.tag === "a");
    if (item.tag !== "a") return element(item.tag, {}, children);
    if (isInLink) return children;
    const { href, title } = item;
    const link = { href, ...(title && { title }), rel: "noopener noreferrer", target: "_blank" };
    return element("a", link, children.some(Boolean) ? children : [href]);
  });
}

function codeBlock(code, info = "") {
  // The block may still be growing, so the button copies what it holds when it is clicked.
  const copy = copyButton((own) => own.closest("figure").querySelector("code").textContent);
  const caption = element("figcaption", {}, [element("span", {}, [info.split(/\s/)[0]]), copy]);
  return element("figure", {}, [caption, element("pre", { tabIndex: 0 }, [element("code", {}, [code])])]);
}

function table({ rows, alignments }, inline) {
  const row = (cells, at) =>
    alignments.map((className, column) =>
      element(at ? "td" : "th", { className }, inline(cells[column] ?? "")),
    );
  return element(
    "table",
    {},
    rows.map((cells, at) => element("tr", {}, row(cells, at))),
  );
}

function blockNode(block, inline) {
  const children = () => block.children.map((child) => blockNode(child, inline));
  switch (block.type) {
    case "paragraph":
      return block.text && element("p", {}, inline(block.text));
    case "heading": {
      // The page has headings of its own above these.
      const tag = `h${Math.min(block.level + 2, 6)}`;
      return element(tag, { className: `level-${block.level}` }, inline(block.lines.join("\n")));
    }
    case "fence":
      return codeBlock(block.lines.join("\n"), block.info);
    case "indented":
      return codeBlock(block.lines.slice(0, block.lines.findLastIndex((line) => line.trim()) + 1).join("\n"));
    case "rule":
      return element("hr");
    case "table":
      return table(block, inline);
    case "quote":
      return element("blockquote", {}, children());
    case "item":
      return element("li", {}, children());
    case "list":
      return block.number
        ? element("ol", { start: Number(block.number) }, children())
        : element("ul", {}, children());
  }
}

// A link may be defined after its use, so the definitions are gathered first.
function gatherDefinitions(blocks, definitions) {
  for (const block of blocks) {
    if (block.type === "paragraph") block.text = withoutDefinitions(block.lines.join("\n"), definitions);
    gatherDefinitions(block.children ?? [], definitions);
  }
}

export function markdown(text) {
  const [blocks, definitions] = [blocksOf(text), new Map()];
  gatherDefinitions(blocks, definitions);
  const inline = (own) => inlineNodes(inlineOf(own.trim(), definitions));
  return blocks.map((block) => blockNode(block, inline)).filter(Boolean);
}
