// A reply as its tokens, each shaded by how likely the model found it.
import { element } from "./dom.js";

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

export function shadedTokens(logprobs, reversed) {
  const inspector = element("p", { className: "alternatives", ariaLive: "polite" }, [
    "Point at a token, or use the arrow keys, to see its alternatives.",
  ]);
  const tokens = reversed ? wordsReversed(wholeCharacters(logprobs)) : wholeCharacters(logprobs);
  let chosen = -1;
  const choose = (at) => {
    if (!tokens[at]) return;
    spans[chosen]?.classList.remove("chosen");
    spans[(chosen = at)].classList.add("chosen");
    const chip = (text, logprob) =>
      element("span", {}, [element("code", {}, [JSON.stringify(text)]), ` ${percent(logprob)} `]);
    const others = tokens[at].others.filter(({ token }) => token !== tokens[at].text);
    inspector.replaceChildren(
      chip(tokens[at].text, tokens[at].logprob),
      "instead of ",
      ...others.map((each) => chip(each.token, each.logprob)),
    );
  };
  const spans = tokens.map((token, at) => {
    const span = element("span", { className: "token", onpointerenter: () => choose(at) }, [token.text]);
    span.style.setProperty("--doubt", 1 - Math.exp(token.logprob));
    return span;
  });
  const onkeydown = ({ key }) => choose(chosen + { ArrowRight: 1, ArrowLeft: -1 }[key]);
  return [
    element(
      "p",
      { tabIndex: 0, role: "group", ariaLabel: "Tokens; the less likely, the more shaded", onkeydown },
      spans,
    ),
    inspector,
  ];
}
