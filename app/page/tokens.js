// A reply as its tokens, each shaded by how likely the model found it.
import { element, patch } from "./dom.js";

const percent = (logprob) => `${(100 * Math.exp(logprob)).toFixed(1)}%`;

// Tokens that hold parts of one character are shown as one.
function wholeCharacters(logprobs) {
  const decoder = new TextDecoder();
  const tokens = [];
  let logprob = 0;
  for (const entry of logprobs) {
    const text = decoder.decode(Uint8Array.from(entry.bytes), { stream: true });
    logprob += entry.logprob;
    if (!text) continue;
    tokens.push({ text, logprob, others: entry.top_logprobs });
    logprob = 0;
  }
  return tokens;
}

function wordsReversed(tokens) {
  const words = [];
  for (const token of tokens) {
    if (/^\s/.test(token.text) || !words.length)
      words.unshift([{ ...token, text: ` ${token.text.trimStart()}` }]);
    else words[0].push(token);
  }
  return words.flat();
}

function chip(text, logprob) {
  return element("span", {}, [element("code", {}, [JSON.stringify(text)]), ` ${percent(logprob)} `]);
}

export function tokensView() {
  let tokens = [];
  let chosen = -1;
  const row = element("p", {
    tabIndex: 0,
    role: "group",
    ariaLabel: "Tokens; the less likely, the more shaded",
  });
  const inspector = element("p", { className: "alternatives", ariaLive: "polite" }, [
    "Point at a token, or use the arrow keys, to see its alternatives.",
  ]);
  const view = element("div", { className: "text" }, [row, inspector]);

  function choose(at) {
    if (!tokens[at]) return;
    row.children[chosen]?.classList.remove("chosen");
    row.children[(chosen = at)].classList.add("chosen");
    const { text, logprob, others } = tokens[at];
    const chips = others.filter(({ token }) => token !== text).map((each) => chip(each.token, each.logprob));
    inspector.replaceChildren(chip(text, logprob), "instead of ", ...chips);
  }

  // Scrolling moves tokens under a pointer that is at rest, so only the pointer's own movement chooses.
  row.onpointermove = row.onpointerdown = ({ target }) => choose([...row.children].indexOf(target));
  row.onkeydown = (event) => {
    const at = { ArrowRight: chosen + 1, ArrowLeft: chosen - 1, Home: 0, End: tokens.length - 1 }[event.key];
    if (at === undefined) return;
    event.preventDefault();
    choose(at);
    row.children[chosen]?.scrollIntoView({ block: "nearest" });
  };

  view.update = (logprobs, reversed) => {
    tokens = reversed ? wordsReversed(wholeCharacters(logprobs)) : wholeCharacters(logprobs);
    const spans = tokens.map(({ text, logprob }, at) => {
      const span = element("span", { className: at === chosen ? "token chosen" : "token" }, [text]);
      span.style.setProperty("--doubt", 1 - Math.exp(logprob));
      return span;
    });
    patch(row, spans);
  };
  return view;
}
