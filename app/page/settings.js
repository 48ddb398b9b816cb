// The settings dialog. Only what differs from the server's defaults is kept, so that those can change.
import { byId } from "./dom.js";
import { load, onChangeElsewhere, save } from "./storage.js";

const dialog = byId("settings");
const fields = [...dialog.querySelectorAll("[name]")];
const propertyOf = (field) => (field.type === "checkbox" ? "checked" : "value");
const typedIn = new Set(); // the fields whose new values are not saved yet
let changed = loadValid();
let defaults = {};

function loadValid() {
  const stored = load("settings", {});
  const isValid = (field) => {
    const trial = Object.assign(field.cloneNode(true), { [propertyOf(field)]: stored[field.name] });
    return typeof stored[field.name] === typeof field[propertyOf(field)] && trial.checkValidity();
  };
  return Object.fromEntries(fields.filter(isValid).map(({ name }) => [name, stored[name]]));
}

function show() {
  for (const field of fields.filter((each) => !typedIn.has(each))) {
    field[propertyOf(field)] = changed[field.name] ?? defaults[field.name] ?? "";
  }
}

function saveTyped() {
  const valid = [...typedIn].filter((field) => field.validity.valid);
  for (const field of valid) {
    const value = field[propertyOf(field)];
    if (String(value || "") === String(defaults[field.name] ?? "")) delete changed[field.name];
    else changed[field.name] = value;
    typedIn.delete(field);
  }
  if (valid.length) save("settings", changed);
}

export function setUpSettings(onChange) {
  const settle = () => (typedIn.clear(), show(), onChange());
  byId("open-settings").onclick = () => dialog.showModal();
  byId("reset-settings").onclick = () => (save("settings", (changed = {})), settle());
  dialog.oninput = ({ target }) => typedIn.add(target);
  dialog.onchange = () => (saveTyped(), onChange());
  // Escape closes it too, and a value that Done would refuse then goes back to what it was.
  dialog.onclose = () => (saveTyped(), settle());
  addEventListener("pagehide", saveTyped);
  onChangeElsewhere("settings", () => ((changed = loadValid()), show(), onChange()));
  show();
}

export function useDefaultsOf(model) {
  // The server's own stops apply whatever a request says.
  defaults = { ...model.default_sampling, stop: "", system: model.default_system_prompt };
  show();
}

export const showsProbabilities = () => Boolean(changed.logprobs);

// An empty one is sent only to keep the server's out, since it would keep a template's own out too.
export function systemMessagesFor(model) {
  const isSent = changed.system || (changed.system === "" && model.default_system_prompt);
  return isSent ? [{ role: "system", content: changed.system }] : [];
}

export function samplingFields() {
  const { system, stop, logit_bias, logprobs, ...plain } = changed;
  const request = {};
  for (const field of fields.filter(({ name }) => (plain[name] ?? "") !== "")) {
    request[field.name] = field.type === "number" ? Number(plain[field.name]) : plain[field.name];
  }
  if (stop) request.stop = stop.split("\n");
  if (logit_bias) {
    const pairs = [...logit_bias.matchAll(/(\d+)\s*=\s*(-?[\d.]+)/g)];
    request.logit_bias = Object.fromEntries(pairs.map(([, id, bias]) => [id, Number(bias)]));
  }
  return request;
}
