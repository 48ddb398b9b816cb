// The settings dialog. Only what differs from the server's defaults is kept, so that those can change.
import { load, save } from "./storage.js";

const dialog = document.getElementById("settings");
const fields = [...dialog.querySelectorAll("[name]")];
const valueOf = (field) => (field.type === "checkbox" ? field.checked : field.value);
let changed = load("settings", {});
let defaults = {};

function show() {
  for (const field of fields) {
    const value = changed[field.name] ?? defaults[field.name];
    field[field.type === "checkbox" ? "checked" : "value"] = value ?? "";
  }
}

export function setUpSettings(onChange) {
  const update = (values) => {
    save("settings", (changed = values));
    onChange();
  };
  document.getElementById("open-settings").onclick = () => dialog.showModal();
  document.getElementById("reset-settings").onclick = () => (update({}), show());
  dialog.oninput = ({ target }) => {
    const { [target.name]: _, ...others } = changed;
    const isDefault = String(valueOf(target) || "") === String(defaults[target.name] ?? "");
    update(isDefault ? others : { ...others, [target.name]: valueOf(target) });
  };
  show();
}

export function useDefaultsOf(model) {
  // The server's own stops apply whatever a request says.
  defaults = { ...model.default_sampling, stop: "", system: model.default_system_prompt };
  show();
}

export const showsProbabilities = () => Boolean(changed.logprobs);

export function requestFor(messages) {
  const { system, stop, logit_bias, logprobs, ...plain } = changed;
  const request = { messages: system ? [{ role: "system", content: system }, ...messages] : messages };
  for (const field of fields.filter(({ name }) => (plain[name] ?? "") !== "")) {
    request[field.name] = field.type === "number" ? Number(plain[field.name]) : plain[field.name];
  }
  if (stop) request.stop = stop.split("\n");
  if (logit_bias)
    request.logit_bias = Object.fromEntries(
      [...logit_bias.matchAll(/(\d+)\s*=\s*(-?[\d.]+)/g)].map(([, id, bias]) => [id, Number(bias)]),
    );
  return logprobs ? { ...request, logprobs, top_logprobs: 5 } : request;
}
