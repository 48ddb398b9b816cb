// The Markdown that chat models write, built as nodes. Raw HTML stays text, and an image is only a link.
import { copyButton, element } from "./dom.js";

const MOST_DEPTH = 12;
const FENCE = /^(\s*)(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^[|: ]*-[-|: ]*$/;
// Each has a bounded length, so that a text full of unclosed marks costs little.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,500}?)\k<ticks>/,
    /!?\[(?<label>[^\]]{1,300})\]\((?<url>(?:https?:\/\/|mailto:)[^\s)]{1,2000})\)/,
    /\*\*\*(?<both>[^\s*].{0,500}?)\*\*\*/,
    /(?<double>\*\*|\b__)(?<strong>\S.{0,500}?)\k<double>/,
    /~~(?<del>\S.{0,500}?)~~/,
    /(?<!\w)(?<single>[*_])(?<em>[^\s*_].{0,500}?)(?<!\s)\k<single>(?!\w)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

function inline(text) {
  const nodes = [];
  let done = 0;
  for (const match of text.matchAll(INLINE)) {
    const { escaped, code, label, url, both, ...marks } = match.groups;
    const tag = ["strong", "del", "em"].find((name) => marks[name]);
    nodes.push(
      text.slice(done, match.index),
      escaped,
      code && element("code", {}, [code]),
      url && element("a", { href: url, rel: "noopener noreferrer", target: "_blank" }, inline(label)),
      both && element("strong", {}, [element("em", {}, inline(both))]),
      tag && element(tag, {}, inline(marks[tag])),
    );
    done = match.index + match[0].length;
  }
  return [...nodes, text.slice(done)];
}

function takeWhile(lines, holds) {
  const end = lines.findIndex((line, at) => !holds(line, at));
  return lines.splice(0, end < 0 ? lines.length : end);
}

function codeBlock(lines) {
  const [, indent, fence, language] = lines.shift().match(FENCE);
  const own = takeWhile(lines, (line) => !(line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim())));
  const code = own.map((line) => (line.startsWith(indent) ? line.slice(indent.length) : line)).join("\n");
  lines.shift();
  const caption = element("figcaption", {}, [element("span", {}, [language.trim()]), copyButton(code)]);
  return element("figure", {}, [caption, element("pre", { tabIndex: 0 }, [element("code", {}, [code])])]);
}

function list(lines, depth) {
  const [, indent, number] = lines[0].match(ITEM);
  const isSibling = (match) => match && match[1].length <= indent.length + 1 && !match[2] === !number;
  const items = [];
  for (let match; isSibling((match = lines[0]?.match(ITEM)));) {
    const first = lines.shift().slice(match[0].length);
    const rest = takeWhile(lines, (line) => !line.trim() || line.startsWith(`${indent}  `));
    const margin = new RegExp(`^ {0,${match[0].length}}`);
    items.push(
      element("li", {}, blocks([first, ...rest.map((line) => line.replace(margin, ""))], depth + 1)),
    );
  }
  return number ? element("ol", { start: Number(number) }, items) : element("ul", {}, items);
}

function table(lines) {
  const [head, , ...body] = takeWhile(lines, (line) => line.includes("|"));
  const cells = (line) =>
    line
      .trim()
      .replace(/^\||\|$/g, "")
      .split(/(?<!\\)\|/);
  const row = (line, tag) =>
    element(
      "tr",
      {},
      cells(line).map((cell) => element(tag, {}, inline(cell.trim()))),
    );
  return element("table", {}, [row(head, "th"), ...body.map((line) => row(line, "td"))]);
}

// Returns what reads the block that starts at this line, unless that is a paragraph.
function readerFor(line, next = "", depth) {
  if (FENCE.test(line)) return codeBlock;
  if (RULE.test(line)) return (lines) => (lines.shift(), element("hr"));
  if (HEADING.test(line)) {
    const [, marks, text] = line.match(HEADING);
    return (lines) => (lines.shift(), element(`h${Math.min(marks.length + 2, 6)}`, {}, inline(text)));
  }
  if (line.includes("|") && next.includes("|") && TABLE_RULE.test(next)) return table;
  if (depth >= MOST_DEPTH) return null;
  if (ITEM.test(line)) return list;
  if (!QUOTE.test(line)) return null;
  return (lines) =>
    element(
      "blockquote",
      {},
      blocks(
        takeWhile(lines, (each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, "")),
        depth + 1,
      ),
    );
}

function blocks(lines, depth) {
  const nodes = [];
  while ((takeWhile(lines, (line) => !line.trim()), lines.length)) {
    const read = readerFor(lines[0], lines[1], depth);
    const paragraph = () =>
      takeWhile(lines, (line, at) => line.trim() && !readerFor(line, lines[at + 1], depth));
    nodes.push(read ? read(lines, depth) : element("p", {}, inline(paragraph().join("\n"))));
  }
  return nodes;
}

export const markdown = (text) => blocks(text.split(/\r\n|[\n\r\u2028\u2029]/), 0);
