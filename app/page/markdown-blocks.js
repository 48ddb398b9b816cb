// CommonMark's blocks, and GitHub's tables. A block is { type, children }, or else { type, lines }.
const MOST_DEPTH = 20;
const CODE_INDENT = 4;
const FENCE = /^(?:(`{3,})([^`]*)|(~{3,})(.*))$/s;
const HEADING = /^(#{1,6})(?:[ \t]|$)/;
const UNDERLINE = /^(?:=+|-+)[ \t]*$/;
const RULE = /^([-*_])(?:[ \t]*\1){2,}[ \t]*$/;
const ITEM = /^(?:([-*+])|(\d{1,9})([.)]))(?=[ \t]|$)/;
const COLUMN_RULE = /^(:?)-+(:?)$/;

// What is left of a line. Indents are counted in columns, and a tab reaches to the next fourth.
class Line {
  column = 0;

  constructor(text) {
    this.text = text;
  }

  get rest() {
    return this.text.replace(/^[ \t]+/, "");
  }

  get indent() {
    let column = this.column;
    for (const space of this.text.match(/^[ \t]*/)[0]) column += space === "\t" ? 4 - (column % 4) : 1;
    return column - this.column;
  }

  skipIndent(columns) {
    for (let left = Math.min(columns, this.indent); left > 0; left--) {
      const restOfTab = this.text[0] === "\t" ? " ".repeat(3 - (this.column % 4)) : "";
      this.text = restOfTab + this.text.slice(1);
      this.column++;
    }
  }

  skipMarker(length) {
    this.column += this.indent + length;
    this.text = this.rest.slice(length);
  }
}

function skipQuoteMarker(line) {
  if (line.indent >= CODE_INDENT || !line.rest.startsWith(">")) return false;
  line.skipMarker(1);
  line.skipIndent(1);
  return true;
}

function continues(container, line) {
  if (container.type === "quote") return skipQuoteMarker(line);
  const isInside = line.rest ? line.indent >= container.width : container.children.length > 0;
  if (isInside) line.skipIndent(container.width);
  return isInside;
}

function cellsOf(text) {
  const inner = text.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

// The columns' alignments, if this line makes a table's head of the one before it.
function alignmentsOf(rule, head) {
  const columns = cellsOf(rule).map((cell) => cell.match(COLUMN_RULE));
  if (!head.includes("|") || !columns.every(Boolean) || columns.length !== cellsOf(head).length) return null;
  return columns.map(([, left, right]) => (left && right ? "center" : right ? "right" : left ? "left" : ""));
}

class BlockReader {
  root = { children: [] };
  open = []; // the quotes and list items that the last line was in, from the outside in
  depth = 0; // how many of those this line is in
  leaf = null; // the block that may take more lines

  read(line) {
    this.depth = 0;
    while (this.depth < this.open.length && continues(this.open[this.depth], line)) this.depth++;
    if (this.isIn("fence")) return this.continueFence(line);
    if (this.isIn("indented") && (line.indent >= CODE_INDENT || !line.rest)) {
      line.skipIndent(CODE_INDENT);
      return this.leaf.lines.push(line.text);
    }
    while (this.depth < MOST_DEPTH && this.openContainer(line));
    if (!line.rest) this.close();
    else if (line.indent >= CODE_INDENT || !this.openMarkedLeaf(line)) this.addText(line);
  }

  isIn(type) {
    return this.depth === this.open.length && this.leaf?.type === type;
  }

  get parent() {
    return this.open[this.depth - 1] ?? this.root;
  }

  close() {
    this.open.length = this.depth;
    this.leaf = null;
  }

  add(block) {
    this.close();
    this.parent.children.push(block);
    return block;
  }

  openContainer(line) {
    if (skipQuoteMarker(line)) return this.enter(this.add({ type: "quote", children: [] }));
    const item = line.indent < CODE_INDENT && !RULE.test(line.rest) && line.rest.match(ITEM);
    if (!item) return false;
    const [marker, bullet, number, delimiter] = item;
    const isEmpty = !line.rest.slice(marker.length).trim();
    // Or a wrapped sentence that goes on with a year and a full stop would start a list.
    if (this.isIn("paragraph") && (isEmpty || Number(number ?? 1) !== 1)) return false;

    const start = line.column;
    line.skipMarker(marker.length);
    const gap = isEmpty || line.indent > CODE_INDENT ? 1 : line.indent;
    const block = { type: "item", children: [], width: line.column + gap - start };
    line.skipIndent(gap);

    this.close();
    const mark = bullet ?? delimiter;
    const last = this.parent.children.at(-1);
    const list = last?.mark === mark ? last : this.add({ type: "list", children: [], mark, number });
    list.children.push(block);
    return this.enter(block);
  }

  enter(container) {
    this.depth = this.open.push(container);
    return true;
  }

  openMarkedLeaf(line) {
    const text = line.rest;
    const [fence, heading] = [text.match(FENCE), text.match(HEADING)];
    if (fence) {
      const [marks, info] = fence.slice(1).filter((part) => part !== undefined);
      this.leaf = this.add({ type: "fence", lines: [], marks, info: info.trim(), indent: line.indent });
    } else if (heading) {
      const title = text
        .slice(heading[1].length)
        .trimEnd()
        .replace(/[ \t]#+$/, "");
      this.add({ type: "heading", lines: [title], level: heading[1].length });
    } else if (this.isIn("paragraph") && UNDERLINE.test(text)) {
      Object.assign(this.leaf, { type: "heading", level: text[0] === "=" ? 1 : 2 });
      this.close();
    } else if (RULE.test(text)) {
      this.add({ type: "rule" });
    } else {
      return this.isIn("paragraph") && this.openTable(text);
    }
    return true;
  }

  openTable(rule) {
    const { lines } = this.leaf;
    const alignments = alignmentsOf(rule, lines.at(-1));
    if (alignments) this.leaf = this.add({ type: "table", rows: [cellsOf(lines.pop())], alignments });
    return Boolean(alignments);
  }

  continueFence(line) {
    const { marks, indent, lines } = this.leaf;
    const text = line.rest.trimEnd();
    const isEnd = line.indent < CODE_INDENT && text.startsWith(marks) && !text.replaceAll(marks[0], "");
    line.skipIndent(indent);
    if (isEnd) this.close();
    else lines.push(line.text);
  }

  addText(line) {
    // A paragraph goes on even without the markers of the quotes and items that it is in.
    if (this.leaf?.type === "paragraph") {
      this.leaf.lines.push(line.rest);
    } else if (line.indent >= CODE_INDENT) {
      line.skipIndent(CODE_INDENT);
      this.leaf = this.add({ type: "indented", lines: [line.text] });
    } else if (this.isIn("table")) {
      this.leaf.rows.push(cellsOf(line.rest));
    } else {
      this.leaf = this.add({ type: "paragraph", lines: [line.rest] });
    }
  }
}

export function blocksOf(text) {
  const reader = new BlockReader();
  const lines = text.split(/\r\n|[\n\r]/);
  if (!lines.at(-1)) lines.pop();
  for (const line of lines) reader.read(new Line(line));
  return reader.root.children;
}
