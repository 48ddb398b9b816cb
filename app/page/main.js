// The chat: its turns, and the one reply that may be under way.
import { fetchModel, streamReply } from "./api.js";
import { asMessageBox } from "./dom.js";
import { requestFor, setUpSettings, showsProbabilities, useDefaultsOf } from "./settings.js";
import { load, save } from "./storage.js";
import { replyView, userView } from "./turn.js";

// The server shares its cores with the browser, so a reply is not redrawn for every token.
const REDRAW_MS = 80;
const byId = (id) => document.getElementById(id);
const [box, scroller, list] = ["message", "scroller", "turns"].map(byId);
const grow = asMessageBox(box);

let turns = load("chat", []).filter((turn) => typeof turn?.content === "string");
let model = null;
let running = null; // the reply under way, its view and what aborts it

function keep() {
  const said = turns.filter((turn) => turn.content || turn.reasoning);
  save("chat", said) ||
    save(
      "chat",
      said.map(({ logprobs, ...rest }) => rest),
    );
}

function report(problem) {
  byId("problem").hidden = !problem;
  byId("problem").firstChild.textContent = problem;
}

function viewOf(turn, at) {
  if (turn.role === "user")
    return userView(turn, (content) => reply([...turns.slice(0, at), { role: "user", content }]));
  const view = replyView({ reasoning: "", ...turn }, () => reply(turns.slice(0, at)));
  view.update({ shaded: showsProbabilities() });
  return view;
}

function draw() {
  list.replaceChildren(
    ...turns.map((turn, at) => (turn === running?.turn ? running.view : viewOf(turn, at))),
  );
  byId("welcome").hidden = turns.length > 0;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

function keepingPlace(change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

function add(turn, { choices: [choice], timings }) {
  turn.content += choice.delta.content ?? "";
  turn.reasoning += choice.delta.reasoning_content ?? "";
  turn.logprobs.push(...(choice.logprobs?.content ?? []));
  Object.assign(turn, choice.finish_reason && { finish: choice.finish_reason, timings });
}

async function reply(before) {
  running?.controller.abort();
  const turn = { role: "assistant", content: "", reasoning: "", logprobs: [], finish: "stopped" };
  const own = (running = { turn, view: replyView(turn), controller: new AbortController() });
  let [waitingFor, isStale] = ["Reading…", false];
  const redraw = () => own.view.update({ waitingFor, shaded: showsProbabilities() });
  const timer = setInterval(() => isStale && ((isStale = false), keepingPlace(redraw)), REDRAW_MS);
  turns = [...before, turn];
  [report, keep, draw, redraw].forEach((step) => step());
  scroller.scrollTop = scroller.scrollHeight;
  byId("status").textContent = "Waiting for the reply.";
  box.focus();

  try {
    turn.reversed = (model ?? (await connect())).reversed_words;
    const messages = before.map(({ role, content }) => ({ role, content }));
    for await (const chunk of streamReply(requestFor(messages), own.controller.signal)) {
      if (!chunk.queued) add(turn, chunk);
      waitingFor = chunk.queued
        ? "Waiting for a free place…"
        : turn.reasoning && !turn.content
          ? "Thinking…"
          : "Writing…";
      isStale = true;
    }
  } catch (error) {
    if (!own.controller.signal.aborted) report(error.message);
  }
  clearInterval(timer);
  if (running !== own) return;
  running = null;
  if (!turn.content && !turn.reasoning && !turn.timings) turns = before;
  keep();
  // Only the last view changes, so that an edit or an open fold further up is left alone.
  keepingPlace(() => own.view.replaceWith(...(turns === before ? [] : [viewOf(turn, before.length)])));
  if (own.view.firstChild.open) list.lastChild.firstChild.open = true;
  if (document.activeElement === byId("stop")) box.focus();
  [byId("send").hidden, byId("stop").hidden] = [false, true];
  byId("status").textContent = redraw();
}

async function connect() {
  model = await fetchModel();
  const size = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format(
    model.parameters,
  );
  document.title = `${model.id} · Rushlight`;
  byId("model-name").textContent = model.id;
  byId("model-facts").textContent =
    `${size} parameters · ${model.context_length.toLocaleString("en")} tokens of context · ${model.precision}`;
  useDefaultsOf(model);
  return model;
}

function start() {
  report();
  connect().catch((error) => report(error.message));
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (running || !box.value.trim()) return;
  reply([...turns, { role: "user", content: box.value }]);
  box.value = "";
  grow();
};
byId("stop").onclick = () => running.controller.abort();
byId("retry").onclick = () => {
  const asked = turns.findLastIndex((turn) => turn.role === "user");
  model ? reply(turns.slice(0, asked + 1)) : start();
};
byId("new-chat").onclick = () => {
  running?.controller.abort();
  [running, turns] = [null, []];
  [report, keep, draw].forEach((step) => step());
  box.focus();
};
addEventListener("pagehide", () => running && keep());

setUpSettings(draw);
draw();
scroller.scrollTop = scroller.scrollHeight;
start();
