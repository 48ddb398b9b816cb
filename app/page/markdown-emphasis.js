// CommonMark's rules for which runs of *, _ and ~ pair up.
const MOST_DEPTH = 20;
const isSpace = (character) => /^\s?$/.test(character);
const isPunctuation = (character) => /[\p{P}\p{S}]/u.test(character);

// Whether a run touches the text on its `inner` side closely enough to be its edge.
const flanks = (outer, inner) =>
  !isSpace(inner) && (!isPunctuation(inner) || isSpace(outer) || isPunctuation(outer));

export function delimiterRun(marks, before, after) {
  const [left, right] = [flanks(before, after), flanks(after, before)];
  // An underscore inside a word, as in snake_case, is no emphasis.
  const isUnderscore = marks[0] === "_";
  return {
    mark: marks[0],
    length: marks.length,
    unused: marks.length,
    opens: left && (!isUnderscore || !right || isPunctuation(before)),
    closes: right && (!isUnderscore || !left || isPunctuation(after)),
  };
}

function canPair(opener, closer) {
  if (opener.mark !== closer.mark) return false;
  // The rule of three keeps *a**b**c* from being read as three separate spans.
  const isAmbiguous = opener.closes || closer.opens;
  return !(isAmbiguous && (opener.length + closer.length) % 3 === 0 && closer.length % 3 !== 0);
}

const asText = (item) => (item.mark ? item.mark.repeat(item.unused) : item);

// Takes texts, nodes and runs, and returns texts and nodes. A node is { tag, children }.
export function withEmphasis(items) {
  const done = [];
  const openers = [];
  // For each kind of closer, how many openers are known not to fit. Unpaired runs then cost linear time.
  const ruledOut = {};

  function close(closer) {
    const kind = `${closer.mark} ${closer.opens} ${closer.length % 3}`;
    let at = openers.length - 1;
    while (at >= (ruledOut[kind] ?? 0) && !canPair(openers[at], closer)) at--;
    if (at < (ruledOut[kind] ?? 0)) {
      ruledOut[kind] = openers.length;
      return false;
    }
    const opener = openers[at];
    const children = done.splice(opener.place + 1).map(asText);
    const used = Math.min(opener.unused, closer.unused, 2);
    opener.unused -= used;
    closer.unused -= used;
    openers.length = opener.unused ? at + 1 : at;
    for (const each in ruledOut) ruledOut[each] = Math.min(ruledOut[each], openers.length);
    done.push(nested(closer.mark === "~" ? "del" : used === 2 ? "strong" : "em", children));
    return true;
  }

  for (const item of items) {
    while (item.closes && item.unused && close(item));
    if (item.opens && item.unused) openers.push(Object.assign(item, { place: done.length }));
    done.push(item);
  }
  return done.map(asText);
}

// A browser cannot lay out thousands of levels, so past a few, what is inside becomes plain text.
export function nested(tag, children) {
  const depth = 1 + children.reduce((deepest, child) => Math.max(deepest, child.depth ?? 0), 0);
  return depth > MOST_DEPTH ? { tag, children: [plainText(children)], depth: 1 } : { tag, children, depth };
}

const plainText = (nodes) => nodes.map((node) => (node.tag ? plainText(node.children) : node)).join("");
