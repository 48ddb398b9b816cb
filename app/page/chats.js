// The stored chats. A chat is a tree of turns, in which turns with one parent are versions of each other.
//
// Format 2: each turn is stored under a name of its own, so tabs never write over each other's.
//   Every turn has { id, chat, parent, role, created, chosen }. A first turn's parent is its chat's id.
//   A user's also has { content, isCompletion }, and an assistant's { replies }, one for each model.
import { load, namesStartingWith, onChangeElsewhere, remove, save } from "./storage.js";

const TURN = "turn.";
const turns = new Map(); // by id

export const newId = () => Date.now().toString(36) + Math.random().toString(36).slice(2, 8);

export function newTurn(chat, parent, fields) {
  return { id: newId(), chat, parent: parent ?? chat, created: Date.now(), chosen: Date.now(), ...fields };
}

const turnsIn = (chat) => [...turns.values()].filter((turn) => turn.chat === chat);
export const parentOf = (turn) => turns.get(turn.parent);
export const isStored = (turn) => turns.has(turn.id);
export const childrenOf = (id) =>
  [...turns.values()].filter((turn) => turn.parent === id).sort((a, b) => a.created - b.created);

// The turns that are shown: at each step, the version that was chosen last.
export function pathOf(chat) {
  const byParent = Map.groupBy(turnsIn(chat), (turn) => turn.parent);
  const path = [];
  for (let versions = byParent.get(chat); versions; versions = byParent.get(path.at(-1).id)) {
    path.push(versions.reduce((last, each) => (each.chosen >= last.chosen ? each : last)));
  }
  return path;
}

export function pathTo(turn) {
  const path = [];
  for (let each = turn; each; each = parentOf(each)) path.unshift(each);
  return path;
}

// The newest first.
export function allChats() {
  const chats = [...Map.groupBy(turns.values(), (turn) => turn.chat)].map(([id, own]) => ({
    id,
    title: pathOf(id)[0]?.content,
    changed: own.reduce((latest, turn) => Math.max(latest, turn.created), 0),
  }));
  return chats.filter(({ title }) => title !== undefined).sort((a, b) => b.changed - a.changed);
}

const withoutLogprobs = (turn) => ({ ...turn, replies: turn.replies?.map(({ logprobs, ...rest }) => rest) });

// Returns false if it could not be saved. Probabilities take most of the room, so they give way first.
export function keep(turn) {
  turns.set(turn.id, turn);
  if (save(TURN + turn.id, turn)) return true;
  for (const each of turns.values()) {
    if (each.replies?.some(({ logprobs }) => logprobs?.length)) save(TURN + each.id, withoutLogprobs(each));
  }
  return save(TURN + turn.id, withoutLogprobs(turn));
}

export function choose(turn) {
  const latest = Math.max(...childrenOf(turn.parent).map(({ chosen }) => chosen));
  return keep(Object.assign(turn, { chosen: Math.max(Date.now(), latest + 1) }));
}

export function discard(turn) {
  turns.delete(turn.id);
  remove(TURN + turn.id);
}

// Returns its turns, with which the deletion can be undone.
export function deleteChat(chat) {
  const own = turnsIn(chat);
  own.forEach(discard);
  return own;
}

function read(name) {
  const turn = load(name, {});
  const said = turn.role === "user" ? [turn] : turn.replies;
  const hasText = Array.isArray(said) && said.every((each) => typeof each?.content === "string");
  if (hasText && name === TURN + turn.id) turns.set(turn.id, turn);
  else turns.delete(name.slice(TURN.length));
}

// Format 1 was one chat, as a list of messages under one name.
function migrate() {
  const messages = load("chat", []).filter((each) => typeof each?.content === "string");
  if (!messages.length) return;
  // Its ids depend on its text alone, so tabs that open at the same moment make one copy.
  const hash = [...JSON.stringify(messages)].reduce((sum, each) => (sum * 31 + each.codePointAt(0)) >>> 0, 0);
  const chat = `v1${hash.toString(36)}`;
  const migrated = messages.map(({ role, ...said }, at) => {
    const fields = role === "user" ? { role, content: said.content } : { role: "assistant", replies: [said] };
    return newTurn(chat, at ? `${chat}-${at - 1}` : null, { id: `${chat}-${at}`, ...fields });
  });
  remove("chat"); // there may be no room for both
  if (migrated.map(keep).every(Boolean)) return;
  for (const turn of migrated) remove(TURN + turn.id);
  save("chat", messages);
}

export function setUpChats(onChange) {
  namesStartingWith(TURN).forEach(read);
  migrate();
  onChangeElsewhere(TURN, (name) => (read(name), onChange()));
}
