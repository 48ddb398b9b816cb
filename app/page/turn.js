// One message on the page.
import { asMessageBox, button, copyButton, element } from "./dom.js";
import { markdown } from "./markdown.js";
import { shadedTokens } from "./tokens.js";

const naturalOrder = (text) => text.trim().split(/\s+/).reverse().join(" ");

export function userView(turn, onEdited) {
  const edit = button("Edit", () => {
    const box = element("textarea", { value: turn.content, ariaLabel: "Edited text", required: true });
    const cancel = () => (view.replaceChildren(...shown), edit.focus());
    const buttons = element("div", { className: "buttons" }, [
      button("Cancel", cancel),
      element("button", { className: "primary" }, ["Save and send"]),
    ]);
    const onsubmit = (event) => (event.preventDefault(), onEdited(box.value));
    view.replaceChildren(
      element("form", { onsubmit, onkeydown: ({ key }) => key === "Escape" && cancel() }, [box, buttons]),
    );
    asMessageBox(box)();
    box.focus();
  });
  const shown = [
    element("p", { className: "bubble" }, [turn.content]),
    element("div", { className: "below" }, [copyButton(turn.content), edit]),
  ];
  const view = element("article", { className: "user", ariaLabel: "You" }, shown);
  return view;
}

function facts({ timings, finish }) {
  const ending = { length: "cut off at the token limit", stopped: "stopped" }[finish];
  const figures = timings && [
    `${Math.round(timings.time_to_first_token_ms).toLocaleString("en")} ms to first token`,
    `${timings.predicted_per_second.toFixed(1)} tok/s`,
    `${timings.cache_n.toLocaleString("en")} cached tokens`,
  ];
  return [...(figures ?? []), ending].filter(Boolean).join(" · ");
}

// `update` redraws it in place, so that the reasoning stays folded or open as the user left it.
export function replyView(turn, onRegenerate) {
  const thought = element("div", { className: "text" });
  const reasoning = element("details", {}, [element("summary", {}, ["Reasoning"]), thought]);
  const answer = element("div", { className: "text answer" });
  const below = element("div", { className: "below" });
  const view = element("article", { className: "reply", ariaLabel: "Reply" }, [reasoning, answer, below]);

  view.update = ({ waitingFor, shaded }) => {
    const text = turn.reversed ? naturalOrder(turn.content) : turn.content;
    view.ariaBusy = String(Boolean(waitingFor));
    reasoning.hidden = !turn.reasoning;
    thought.replaceChildren(...markdown(turn.reasoning));
    answer.replaceChildren(
      ...(shaded && turn.logprobs?.length ? shadedTokens(turn.logprobs, turn.reversed) : markdown(text)),
    );
    if (!waitingFor) {
      const hint = shaded && !turn.logprobs?.length && text ? " · regenerate to see probabilities" : "";
      below.replaceChildren(
        copyButton(text),
        button("Regenerate", onRegenerate),
        element("span", {}, [facts(turn) + hint]),
      );
    } else if (below.textContent !== waitingFor) {
      below.replaceChildren(element("span", { className: "waiting" }, [waitingFor]));
    }
    return text;
  };
  return view;
}
