// CommonMark's inline marks, and GitHub's strikethrough and bare addresses. Raw HTML stays text.
import { delimiterRun, nested, withEmphasis } from "./markdown-emphasis.js";

const SAFE_URL = /^(?:https?:\/\/|mailto:)/i;
// The names that models write. The whole table is too large to ship, and the browser's would take markup.
const ENTITIES = {
  amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", nbsp: "\u00a0", copy: "©", reg: "®", trade: "™",
  deg: "°", plusmn: "±", times: "×", divide: "÷", ne: "≠", le: "≤", ge: "≥", larr: "←", rarr: "→",
  ndash: "–", mdash: "—", hellip: "…", middot: "·", bull: "•", lsquo: "‘", rsquo: "’", ldquo: "“",
  rdquo: "”", euro: "€", pound: "£",
}; // prettier-ignore
const ESCAPE = /\\([!-/:-@[-`{-~])|&(?:#(\d{1,7})|#[xX]([\da-fA-F]{1,6})|(\w{2,8}));/g;
const EMAIL = /[a-zA-Z\d][\w.+-]{0,63}@[a-zA-Z\d-]{1,63}(?:\.[a-zA-Z\d-]{1,63})+/.source;

// Every pattern has a bounded length, so that a text full of unclosed marks costs little.
const MARK = new RegExp(
  [
    `(?<escape>${ESCAPE.source})`,
    /(?<lineBreak>\\\n|(?<! ) *\n)/.source,
    /(?<ticks>`+)/.source,
    /(?<run>\*+|_+|(?<!~)~~(?!~))/.source,
    /(?<opening>!?\[)/.source,
    /(?<closing>\])/.source,
    `<(?<angled>(?:https?://|mailto:)[^\\s<>]{1,2000}|${EMAIL})>`,
    /(?<![a-zA-Z\d@./])(?<bare>(?:https?:\/\/|www\.)[^\s<>[\]`"\u3000-\u303f\uff00-\uff20]{1,2000})/.source,
    `(?<![a-zA-Z\\d.+/:-])(?<email>${EMAIL})`,
  ].join("|"),
  "g",
);

function destinationPattern() {
  let plain = /[^\s()\\]|\\\S/.source;
  for (let depth = 0; depth < 3; depth++) plain = `[^\\s()\\\\]|\\\\\\S|\\((?:${plain}){0,500}\\)`;
  return `<(?<angled>(?:[^<>\\n\\\\]|\\\\.){0,2000})>|(?<plain>(?!<)(?:${plain}){1,2000})`;
}

const quoted = (open, close) => `${open}(?:[^${open}${close}\\\\]|\\\\.){0,1000}${close}`;
const TITLE = [quoted('"', '"'), quoted("'", "'"), quoted("\\(", "\\)")].join("|");
const TARGET = `(?:${destinationPattern()})(?:\\s{1,20}(?<title>${TITLE}))?`;
const LABEL = /\[(?<label>(?:[^[\]\\]|\\.){0,999})\]/.source;
const INLINE_TARGET = new RegExp(`\\(\\s{0,20}${TARGET}\\s{0,20}\\)`, "ys");
const REFERENCE = new RegExp(LABEL, "ys");
const DEFINITION = new RegExp(`^${LABEL}:\\s{0,20}${TARGET}[ \\t]*(?:\\n|$)`, "s");

function unescaped(text) {
  return text.replace(ESCAPE, (whole, escaped, decimal, hexadecimal, name) => {
    if (escaped) return escaped;
    if (name) return Object.hasOwn(ENTITIES, name) ? ENTITIES[name] : whole;
    const code = decimal ? Number(decimal) : parseInt(hexadecimal, 16);
    return code > 0 && code <= 0x10ffff ? String.fromCodePoint(code).toWellFormed() : "\ufffd";
  });
}

function targetOf(match) {
  if (!match) return null;
  const { angled, plain, title } = match.groups;
  const href = unescaped(angled ?? plain);
  return SAFE_URL.test(href) ? { href, title: title && unescaped(title.slice(1, -1)) } : null;
}

const labelKey = (label) => label.trim().replace(/\s+/g, " ").toLowerCase();

// Moves the link definitions that start a paragraph into `definitions`, and returns the rest of it.
export function withoutDefinitions(text, definitions) {
  for (let match; targetOf((match = text.match(DEFINITION))) && labelKey(match.groups.label);) {
    const key = labelKey(match.groups.label);
    if (!definitions.has(key)) definitions.set(key, targetOf(match));
    text = text.slice(match[0].length);
  }
  return text;
}

function matchAt(pattern, text, at) {
  pattern.lastIndex = at;
  return pattern.exec(text);
}

// The punctuation after an address belongs to the sentence, as does a bracket that the address did not open.
function withoutTrailing(address) {
  const count = (bracket) => address.split(bracket).length;
  let [end, unopened] = [address.length, count(")") - count("(")];
  while ("?!.,:;*_~'".includes(address[end - 1]) || (address[end - 1] === ")" && unopened-- > 0)) end--;
  return address.slice(0, end);
}

function addressLink(text) {
  const scheme = SAFE_URL.test(text) ? "" : text.startsWith("www.") ? "https://" : "mailto:";
  return { tag: "a", children: [text], href: scheme + text };
}

class InlineReader {
  items = [];
  brackets = []; // those that are still open
  at = 0;

  constructor(text, definitions) {
    Object.assign(this, { text, definitions });
    this.tickRuns = Map.groupBy(text.matchAll(/`+/g), ([ticks]) => ticks.length);
  }

  read() {
    for (let match; (match = matchAt(MARK, this.text, this.at));) {
      this.items.push(this.text.slice(this.at, match.index));
      this.at = match.index + match[0].length;
      const item = this.itemFor(match.groups, match.index);
      this.items.push(item);
    }
    return withEmphasis([...this.items, this.text.slice(this.at)]);
  }

  itemFor({ escape, lineBreak, ticks, run, opening, closing, angled, bare, email }, start) {
    if (escape) return unescaped(escape);
    if (lineBreak) return "\n";
    if (ticks) return this.codeSpan(ticks);
    if (closing) return this.link(start) ?? closing;
    if (run) {
      const before = [...this.text.slice(Math.max(start - 2, 0), start)].at(-1) ?? "";
      const [after = ""] = this.text.slice(this.at, this.at + 2);
      return delimiterRun(run, before, after);
    }
    if (opening) {
      this.brackets.push({ place: this.items.length, start: this.at, isImage: opening !== "[" });
      return opening;
    }
    if (!bare) return addressLink(angled ?? email);
    const address = withoutTrailing(bare);
    this.at = start + address.length;
    return /^(?:https?:\/\/|www\.)./.test(address) ? addressLink(address) : address;
  }

  codeSpan(ticks) {
    const end = this.tickRuns.get(ticks.length)?.find(({ index }) => index > this.at)?.index;
    if (!end) return ticks;
    const code = this.text.slice(this.at, end).replaceAll("\n", " ");
    this.at = end + ticks.length;
    const isPadded = code.startsWith(" ") && code.endsWith(" ") && code.trim();
    return { tag: "code", children: [isPadded ? code.slice(1, -1) : code] };
  }

  // An image is only a link too, so that a reply can make the browser fetch nothing.
  link(end) {
    const bracket = this.brackets.pop();
    if (!bracket || bracket.holdsLink) return null;
    const inline = matchAt(INLINE_TARGET, this.text, this.at);
    const reference = matchAt(REFERENCE, this.text, this.at);
    const label =
      reference?.groups.label || this.text.slice(bracket.start, Math.min(end, bracket.start + 1000));
    const target = targetOf(inline) ?? this.definitions.get(labelKey(label));
    if (!target) return null;
    this.at += (targetOf(inline) ? inline : reference)?.[0].length ?? 0;
    if (!bracket.isImage) for (const outer of this.brackets) outer.holdsLink ||= !outer.isImage;
    const [, ...inside] = this.items.splice(bracket.place);
    return { ...nested("a", withEmphasis(inside)), ...target };
  }
}

// Returns texts, and nodes of the form { tag, children }. A link also has `href`, and perhaps `title`.
export const inlineOf = (text, definitions) => new InlineReader(text, definitions).read();
