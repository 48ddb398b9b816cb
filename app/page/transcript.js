// The open chat's turns, and the scrolling that follows a reply.
import { byId } from "./dom.js";
import { repliesView, userView } from "./turn.js";

const NEAR_END_PIXELS = 60;
const [scroller, list] = ["scroller", "turns"].map(byId);
let views = new Map(); // by turn id
let isPressed = false;

// A button that moved between the press and the release would miss its click.
scroller.onpointerdown = () => (isPressed = true);
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => (isPressed = false));

export function scrollToEnd() {
  scroller.scrollTop = scroller.scrollHeight;
}

export function drawTurns(path, state, actions) {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PIXELS;
  const viewOf = (turn) =>
    views.get(turn.id) ?? (turn.role === "user" ? userView : repliesView)(turn, actions);
  const shown = new Map(path.map((turn) => [turn.id, viewOf(turn)]));
  for (const [id, view] of views) if (!shown.has(id)) view.remove();
  views = shown;

  const models = new Set(path.flatMap(({ replies }) => replies ?? []).map(({ model }) => model));
  const showsModel = state.hasSeveralModels || models.size > 1;
  for (const turn of path) {
    const view = views.get(turn.id);
    // The views that stay are always the start of the path, so new ones go at the end.
    if (!view.isConnected) list.append(view);
    view.update(turn, { ...state, showsModel });
  }
  byId("welcome").hidden = path.length > 0;
  if (isAtEnd && !isPressed) scrollToEnd();
}

export function focusVersionsOf(turn) {
  views.get(turn.id)?.querySelector(".versions button:enabled")?.focus();
}
