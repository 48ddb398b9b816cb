// One turn on the page. A view is updated in place, so an open edit, a fold or a selection stays as it is.
import { childrenOf, newTurn, parentOf } from "./chats.js";
import { asMessageBox, button, copyButton, element } from "./dom.js";
import { replyView } from "./reply.js";
import { recall, remember, remove } from "./storage.js";

function versionSwitch(actions) {
  let [earlier, later] = [];
  const count = element("span");
  const back = button("‹", () => actions.choose(earlier), "Earlier version");
  const forth = button("›", () => actions.choose(later), "Later version");
  const view = element("span", { className: "versions" }, [back, count, forth]);
  view.update = (turn) => {
    const versions = childrenOf(turn.parent);
    const at = versions.findIndex(({ id }) => id === turn.id);
    [earlier, later] = [versions[at - 1], versions[at + 1]];
    [view.hidden, back.disabled, forth.disabled] = [versions.length < 2, !earlier, !later];
    count.textContent = `${at + 1} / ${versions.length}`;
  };
  return view;
}

const editName = (id) => `edit.${id}`;

export function userView(turn, actions) {
  const box = element("textarea", { ariaLabel: "Edited text", required: true });
  const cancel = () => (remove(editName(turn.id)), showEditor(false), edit.focus());
  const form = element("form", { onkeydown: ({ key }) => key === "Escape" && cancel() }, [
    box,
    element("div", { className: "buttons" }, [
      button("Cancel", cancel),
      element("button", { className: "primary" }, ["Save and send"]),
    ]),
  ]);
  const grow = asMessageBox(box, (text) => remember(editName(turn.id), { text }));
  form.onsubmit = (event) => {
    event.preventDefault();
    const { role, isCompletion } = turn;
    actions.answer(
      newTurn(turn.chat, turn.parent, { role, isCompletion, content: box.value, replaces: turn.id }),
    );
  };

  const bubble = element("p", { className: "bubble" }, [turn.content]);
  const edit = button("Edit", () => ((box.value = turn.content), showEditor(true), box.focus()));
  const answer = button("Answer", () => actions.answer(turn));
  const versions = versionSwitch(actions);
  const below = element("div", { className: "below" }, [
    versions,
    copyButton(() => turn.content),
    edit,
    answer,
  ]);
  const view = element("article", { className: "user", ariaLabel: "You" }, [bubble, below, form]);

  function showEditor(isShown) {
    [form.hidden, bubble.hidden, below.hidden] = [!isShown, isShown, isShown];
    if (isShown) requestAnimationFrame(grow);
  }

  const { text } = recall(editName(turn.id), {});
  box.value = text ?? "";
  showEditor(text !== undefined);
  view.update = (current, { isAnswering }) => {
    versions.update(current);
    answer.hidden = isAnswering || childrenOf(turn.id).length > 0;
  };
  return view;
}

// Once an edit has become a turn of its own, its text need not be kept apart.
export function forgetEditFor({ replaces, content }) {
  if (recall(editName(replaces), {}).text === content) remove(editName(replaces));
}

export function repliesView(turn, actions) {
  const question = parentOf(turn);
  const replies = turn.replies.map(() => replyView(question, actions));
  const versions = versionSwitch(actions);
  const regenerate = button("Regenerate", () => actions.answer(question));
  const controls = element("span", {}, [versions, question?.role === "user" && regenerate]);
  const view = element("div", { className: "replies" }, replies);
  replies[0].querySelector(".below").prepend(controls);
  view.update = (current, { writing, shaded, showsModel }) => {
    const isWriting = writing?.id === turn.id;
    const options = { isWriting, shaded, showsModel: showsModel || replies.length > 1 };
    versions.update(current);
    regenerate.hidden = isWriting;
    (isWriting ? writing : current).replies.forEach((reply, at) => replies[at].update(reply, options));
  };
  return view;
}
